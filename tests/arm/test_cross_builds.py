"""`--target`: choosing the compiler, the cache of runtimes, libraries, and CMake's toolchain files."""

import json
import os
import shlex
import subprocess

import pytest
from binaries import description, refused
from needs import needs_arm
from support import ARM, EMULATOR, MLOWER, TESTS, attempt, run, write

LINE = TESTS / "embedding" / "line.json"
BUILD = [MLOWER, "build", LINE, "--target", ARM]

USE_LINE = """
#include <stdio.h>
#include "line.h"
int main(void) {
    line_model *model;
    if (line_create(&model, NULL) != 0)
        return 1;
    line_destroy(model);
    return puts("created") < 0;
}
"""

pytestmark = needs_arm


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--target riscv64-linux-gnu", ["unknown target", ARM]),
        ("--target aarch64-linux-android", ["unknown target"]),
        ("--target ../aarch64-linux-gnu", ["unknown target"]),
        (f"--target {ARM} --cpu haswell", ["--target x86_64-linux-gnu"]),
        (f"--target {ARM} --cpu neoverse-nl", ["did you mean `neoverse-n1`"]),
        (f"--target {ARM} --cpu native", ["unknown CPU `native`", "`generic`"]),
        ("--cpu neoverse-n1", [f"--target {ARM}"]),
        (f"--target {ARM} --cc gcc", ["`gcc` does not compile for AArch64"]),
        (f"--cc {ARM}-gcc", ["does not compile for x86-64", "`--target`"]),
        (f"--target {ARM} --cc-flag=-nostdinc", ["stdlib.h", "libc6-dev-arm64-cross"]),
        (f"--target {ARM} --distributed", ["`--cc`", "`mpicc`"]),
    ],
)
def test_refusals(flags, words):
    refused(words, MLOWER, "build", LINE, *flags.split())
    assert os.listdir() == []


def test_a_missing_compiler_is_named_with_its_package():
    nowhere = ["env", "PATH=/nowhere"]
    refused([f"`{ARM}-gcc`", f"apt install gcc-{ARM}"], *nowhere, *BUILD)
    done = attempt(*nowhere, MLOWER, "doctor", "--target", ARM)
    assert done.returncode == 1 and f"gcc-{ARM}" in done.stdout
    assert "fmla" in run(*nowhere, MLOWER, "dump", LINE, "--target", ARM, "--format", "asm").stdout


def test_builds_that_race_compile_one_runtime(tmp_path, monkeypatch):
    """With names that a shell would take apart. The compiler notes its calls, and optimizes nothing."""
    odd = "a b,'$(c)\";d"
    cache, calls, compiler = tmp_path / odd, tmp_path / "calls", tmp_path / f"{odd}-cc"
    note = f'printf "%s\\n" "$*" >>{shlex.quote(str(calls))}'
    compiler.write_text(f'#!/bin/sh\n{note}\nexec {ARM}-gcc "$@" -O0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    command = [*BUILD, "--cc", compiler, f"--cc-flag=-DUNUSED={odd}", "-o"]

    racers = [subprocess.Popen([*command, name]) for name in "abc"]
    assert [racer.wait() for racer in racers] == [0] * 3
    assert len({(tmp_path / name).read_bytes() for name in "abc"}) == 1
    run(*EMULATOR, "a", "bench", "--steps", 2)
    assert len(os.listdir(cache / "mlower" / "runtime")) == 1
    lines = calls.read_text().splitlines()
    assert sum("runtime/pool.c" in line for line in lines) == 1
    assert all(line.startswith(f"-DUNUSED={odd} ") for line in lines)


def test_a_runtime_that_fails_to_compile_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    refused([f"`{ARM}-gcc` failed", "error"], *BUILD, "--cc-flag=-DMlrtError=1")
    assert os.listdir() == ["cache"] and os.listdir("cache/mlower/runtime") == []


@pytest.mark.parametrize(("emit", "library"), [("lib", "libline.a"), ("shared", "libline.so")])
def test_a_library(emit, library, tmp_path):
    run(*BUILD, "--emit", emit, "-o", library)
    (tmp_path / "use.c").write_text(USE_LINE)
    run(f"{ARM}-gcc", "use.c", library, "-Wl,-rpath,$ORIGIN", "-pthread", "-lm", "-ldl")
    assert run(*EMULATOR, "a.out").stdout == "created\n"


def test_an_archive_refuses_weights_that_no_linker_could_place(tmp_path):
    count = 2**29
    module = {"buffers": {"w": f"torch.zeros({count})"}}
    model = write(description({"x": {"shape": [1]}}, ["return x + self.w[-1]"], module), tmp_path)
    tensor = {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}
    header = json.dumps({"w": tensor}).encode()
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate("w", 8 + len(header) + 4 * count)
    flags = ["--target", ARM, "--embed", "w", "--emit", "lib"]
    refused(["2 GB", "`--emit shared`"], MLOWER, "build", model, *flags)


def test_cmake_follows_a_toolchain_file(tmp_path):
    (tmp_path / "use.c").write_text(USE_LINE)
    (tmp_path / "arm.cmake").write_text(
        "set(CMAKE_SYSTEM_NAME Linux)\n"
        "set(CMAKE_SYSTEM_PROCESSOR aarch64)\n"
        f"set(CMAKE_C_COMPILER {ARM}-gcc)\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\n"
        "project(use C)\n"
        "find_package(mlower REQUIRED)\n"
        f'mlower_add_executable(trainer "{LINE}" CPU cortex-a76)\n'
        f'mlower_add_library(line "{LINE}")\n'
        "add_executable(use use.c)\n"
        "target_link_libraries(use PRIVATE line)\n"
    )
    prefix = f"-DCMAKE_PREFIX_PATH={MLOWER.parents[1]}"
    run("cmake", "-S", ".", "-B", "build", "-DCMAKE_TOOLCHAIN_FILE=arm.cmake", prefix)
    run("cmake", "--build", "build")
    assert run(*EMULATOR, "build/use").stdout == "created\n"
    assert "cortex-a76" in run(*EMULATOR, "build/trainer", "info").stdout
