# shellcheck shell=bash
# What the scripts share: installing what is missing, and building. Sourced, from any folder.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${XDG_CACHE_HOME:-$HOME/.cache}/mlower/venv
cores=$(env -u OMP_NUM_THREADS nproc) # which nproc would otherwise report

fail() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

heading() {
    printf '\n== %s (at %d s)\n' "$*" "$SECONDS"
}

apt_get() {
    local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@")
    if ((EUID == 0)); then "${command[@]}"; else sudo "${command[@]}"; fi
}

is_installed() {
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

update_package_lists() {
    command -v apt-get >/dev/null ||
        fail "this is for Debian and Ubuntu; docs/install.md says what to install elsewhere"
    [[ -v lists_are_fresh ]] || apt_get update
    lists_are_fresh=yes
}

install_packages() {
    local package missing=()
    for package; do
        is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "installing ${missing[*]}"
    update_package_lists
    apt_get install --yes --no-install-recommends "${missing[@]}"
}

# An LLVM that is there already, or else the best that the distribution has.
install_llvm() {
    local version versions=(19 22 21 20 18 17 16)
    for version in "${versions[@]}"; do
        if is_installed "llvm-$version-dev"; then return; fi
    done
    update_package_lists
    for version in "${versions[@]}"; do
        if apt-cache show "llvm-$version-dev" >/dev/null 2>&1; then
            install_packages "llvm-$version-dev"
            return
        fi
    done
    fail "this distribution has no LLVM from 16 to 22; Debian 12 and Ubuntu 24.04 do"
}

install_build_tools() {
    install_llvm
    install_packages gcc libc6-dev cmake ninja-build libcjson-dev
}

# To build for AArch64 on x86-64, and to run the result.
install_arm_tools() {
    [[ $(uname -m) != x86_64 ]] || install_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
}

# One virtual environment, which every checkout shares.
create_venv() {
    if [[ ! -x $venv/bin/pip ]]; then
        install_packages python3 python3-venv
        python3 -m venv "$venv"
    fi
}

# install_python REQUIREMENTS
install_python() {
    create_venv
    "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$1"
    export PATH=$venv/bin:$PATH
}

# Without a CUDA toolkit, NVIDIA's wheels in the virtual environment give NVRTC and the headers.
find_cuda() {
    if [[ -z ${CUDA_HOME:-}${CUDA_PATH:-} && ! -e /usr/local/cuda/include/cuda.h ]]; then
        CUDA_HOME=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia/cu13
        export CUDA_HOME
    fi
}

# build FOLDER [CMAKE OPTIONS]
build() {
    CMAKE_GENERATOR=Ninja cmake -S "$root" -B "$root/$1" --log-level=WARNING "${@:2}"
    cmake --build "$root/$1" --parallel "$cores"
}
