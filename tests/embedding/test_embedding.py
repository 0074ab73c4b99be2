"""Libraries and their headers, embedded weights, and builds by CMake and Make."""

import json
import shutil
import subprocess

import pytest
import torch
from binaries import description
from libraries import SANITIZE, SYSTEM, library
from safetensors.torch import load_file, save_file
from support import DEVICE, MLOWER, ROOT, TESTS, attempt, run, write

LINE = TESTS / "embedding" / "line.json"
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
FUNCTIONS = """clone create destroy error get infer load_checkpoint load_weights output_shapes
    reset save_checkpoint save_weights set set_lr set_lr_scale set_momentum set_shapes
    set_size shape train_step""".split()  # noqa: SIM905

# Prints y for x = {1, 2}, from each model that it is given as an X macro.
APP = """
#include <stdio.h>
#define X(name) { \\
    name##_model *model; float x[4] = {1, 2}, y[2]; \\
    if (name##_create(&model, NULL) || name##_infer(model, x, y, NULL)) return 1; \\
    printf("%g ", y[0]); \\
    name##_destroy(model); }
"""


def app(folder, *names, file="app.c"):
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    uses = " ".join(f"X({name})" for name in names)
    (folder / file).write_text(f"{includes}{APP}int main(void) {{ {uses} return 0; }}\n")
    return folder / file


def weights(path, bias):
    """With these, y is 5 + bias."""
    save_file({"fc.weight": torch.tensor([[1.0, 2.0]]), "fc.bias": torch.tensor([bias])}, path)
    return path


def line(folder, name="line", **keys):
    return write(json.loads(LINE.read_text()) | keys, folder, name)


def symbols(*command):
    rows = run("nm", *command).stdout.splitlines()
    return sorted(row.split()[-1].partition("@")[0] for row in rows if " " in row)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return library(LINE, tmp_path_factory.mktemp("line") / "libline.a")


@pytest.mark.quick
@pytest.mark.numeric
def test_every_function(archive, tmp_path):
    wraps = [f"-Wl,--wrap={f}" for f in ("malloc", "calloc", "realloc", "aligned_alloc", "mmap")]
    source, program = TESTS / "embedding" / "interface.c", tmp_path / "interface"
    run("cc", source, "-I", archive.parent, archive, *wraps, *SYSTEM, "-o", program)
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.numeric
def test_sizes_that_vary(tmp_path):
    built = library(TESTS / "embedding" / "sized.json", tmp_path / "libsized.a")
    source, program = TESTS / "embedding" / "sized.c", tmp_path / "sized"
    run("cc", source, *STRICT, "-I", tmp_path, built, *SYSTEM, "-o", program)
    run(program)


@pytest.mark.numeric
def test_threads_forks_and_weights_that_are_absent_or_spoiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared = library(line(tmp_path, needs_weights=True), tmp_path / "libline.so")
    source, program = TESTS / "embedding" / "sharing.c", tmp_path / "sharing"
    run("cc", source, "-I.", shared.name, "-Wl,-rpath,$ORIGIN", *SYSTEM, "-o", program)
    weights(tmp_path / "base", -1.0)
    (tmp_path / "adapter").mkdir()
    save_file({"fc.bias": torch.tensor([3.0])}, "adapter/adapter_model.safetensors")
    run(program, DEVICE)


def test_a_first_checkpoint_does_not_disturb_a_clone(tmp_path):
    layers = {"fc": {"type": "Linear", "in_features": 256, "out_features": 256}}
    doc = description({"x": {"shape": [64, 256]}}, ["return self.fc(x)"], {"layers": layers})
    doc |= {"loss": "output.sum()", "optimizers": [{"type": "Adam"}]}
    built = library(write(doc, tmp_path, "wide"), tmp_path / "libwide.a")
    source, program = TESTS / "embedding" / "first_save.c", tmp_path / "first_save"
    run("cc", source, "-I", tmp_path, built, *SYSTEM, "-o", program)
    run(program)


def test_exports_are_the_models_alone(archive, tmp_path):
    expected = [f"line_{function}" for function in FUNCTIONS]
    assert symbols("--extern-only", "--defined-only", archive) == expected
    shared = library(LINE, tmp_path / "libline.so.1")
    assert symbols("--dynamic", "--defined-only", shared) == expected
    assert (tmp_path / "line.h").read_text() == (archive.parent / "line.h").read_text()
    forbidden = {"exit", "_exit", "abort", "stdout", "stderr", "printf", "puts", "sigaction"}
    assert forbidden & set(symbols("--dynamic", "--undefined-only", shared)) == set()


@pytest.mark.parametrize(
    ("compiler", "standard", "file"), [("cc", "c99", "app.c"), ("c++", "c++17", "app.cc")]
)
def test_header_is_strict_c_and_cxx(archive, compiler, standard, file, tmp_path):
    flags = [f"-std={standard}", *STRICT, "-I", archive.parent]
    run(compiler, *flags, app(tmp_path, "line", file=file), archive, *SYSTEM, "-o", tmp_path / "a")


def test_header_takes_any_name_and_type(tmp_path):
    module = {"inputs": ["model", "new", "z"], "forward": ["return model, new, z, model + 1"]}
    inputs = {
        "model": {"shape": [2, 3], "dtype": "int32"},
        "new": {"shape": [], "dtype": "bool"},
        "z": {"shape": [5], "dtype": "complex64"},
    }
    doc = {"mlower": 1, "modules": {"M": module}, "model": {"type": "M"}, "inputs": inputs}
    library(write(doc | {"outputs": ["MODEL", "int", "é", "è"]}, tmp_path, "m"), tmp_path / "m.o")
    (tmp_path / "use.cc").write_text("""
        #include "m.h"
        static_assert(M_MODEL_DIM1 == 3 && M_MODEL_2_LENGTH == 6 && M_NEW_RANK == 0);
        static_assert(M_Z_RANK == 1 && M_Z_DIM0 == 5 && M_Z_LENGTH == 10);
        int (*infer)(m_model *, const int32_t *, const uint8_t *, const float *,
                     int32_t *, uint8_t *, float *, int32_t *) = m_infer;
    """)
    run("c++", "-std=c++17", *STRICT, "-fsyntax-only", tmp_path / "use.cc")
    assert "m_train_step" not in (tmp_path / "m.h").read_text()


@pytest.mark.numeric
def test_archives_and_shared_libraries_meet_in_one_program(tmp_path):
    files = {"one": "libone.a", "two": "libtwo.a", "three": "libthree.so"}
    libraries = [
        library(
            line(tmp_path, name), tmp_path / file, "--embed", weights(tmp_path / name, float(i))
        )
        for i, (name, file) in enumerate(files.items())
    ]
    run(
        "cc",
        app(tmp_path, *files),
        *libraries,
        *SYSTEM,
        "-Wl,-rpath,$ORIGIN",
        "-o",
        tmp_path / "app",
    )
    assert run(tmp_path / "app").stdout == "5 6 7 "


def test_executable_with_embedded_weights(tmp_path):
    embedded, binary = weights(tmp_path / 'a "b" \\ é', 3.0), tmp_path / "line"
    run(MLOWER, "build", LINE, "--embed", embedded, "-o", binary)
    embedded.unlink()
    save_file({"x": torch.tensor([[1.0, 2.0], [3.0, 4.0]])}, tmp_path / "x")
    run(binary, "infer", "--data", tmp_path / "x", "--out", tmp_path / "y")
    assert load_file(tmp_path / "y")["y"].tolist() == [[8], [14]]


@pytest.mark.parametrize(
    ("tensors", "word"),
    [
        ({"fc.weight": torch.ones(1, 2)}, "fc.bias"),
        ({"fc.weight": torch.ones(2, 1), "fc.bias": torch.ones(1)}, "[1, 2]"),
        (None, "wrong.safetensors"),
    ],
    ids=["missing", "shape", "not_safetensors"],
)
def test_wrong_weights_are_refused_by_the_build(tensors, word, tmp_path):
    file = tmp_path / "wrong.safetensors"
    file.write_text("weights")
    if tensors:
        save_file(tensors, file)
    done = attempt(MLOWER, "build", LINE, "--embed", file, "-o", tmp_path / "line")
    assert done.returncode == 1 and word in done.stderr, done.stderr
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("name", ["step", "epoch", "total_steps"])
def test_a_library_knows_the_step_alone(name, tmp_path):
    source = line(tmp_path, optimizers=[{"type": "SGD", "lr": f"0.1 / (1 + {name})"}])
    done = attempt(MLOWER, "build", source, "--emit", "lib", "-o", tmp_path / "libline.a")
    refusal = f"error[unsupported]: a library does not know `{name}`"
    assert (done.returncode, refusal in done.stderr) == (
        (0, False) if name == "step" else (1, True)
    )


PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(app C)
find_package(mlower REQUIRED)
mlower_add_library(one one.json WEIGHTS w.safetensors SET batch=2 DEVICE {device})
mlower_add_library(two two.json SHARED WEIGHTS w.safetensors KEEP_OUTPUTS y calls
                   QUANTIZE bf16 CPU_PRECISION fp32
                   OPTIONS --werror $<$<CONFIG:Absent>:--absent>)
add_executable(app app.c)
target_link_libraries(app PRIVATE one two)
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installed mlower that has been moved since."""
    if not (MLOWER.parent.parent / "cmake_install.cmake").exists():
        return shutil.copytree(MLOWER.parent.parent, tmp_path_factory.mktemp("prefix") / "a place")
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", MLOWER.parent.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "a place")


def configure(source, out, prefix, generator="Ninja"):
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={' '.join(SANITIZE)}"]
    return attempt("cmake", "-G", generator, "-S", source, "-B", out, *flags)


@pytest.mark.large
@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_cmake_rebuilds_what_changed_and_only_that(prefix, generator, tmp_path):
    source, out = tmp_path / "a folder", tmp_path / "the build"
    source.mkdir()
    one = line(source, "one")
    line(source, "two")
    app(source, "one", "two")
    weights(source / "w.safetensors", 0.0)
    (source / "CMakeLists.txt").write_text(PROJECT.format(device=DEVICE))
    done = configure(source, out, prefix, generator)
    assert done.returncode == 0, done.stderr

    def rebuild():
        models = run("cmake", "--build", out).stdout.count("Compiling the model")
        return models, run(out / "app").stdout

    assert rebuild() == (2, "5 5 ")
    assert rebuild() == (0, "5 5 ")
    one.write_text(one.read_text().replace("self.fc(x)", "self.fc(2 * x)"))
    assert rebuild() == (1, "10 5 ")
    weights(source / "w.safetensors", 1.0)
    assert rebuild() == (2, "11 6 ")
    (prefix / "bin" / "mlower").touch()
    assert rebuild() == (2, "11 6 ")


def test_cmake_refuses_a_bad_call(prefix, tmp_path):
    project = PROJECT.format(device="cpu").replace("one.json WEIGHTS", "one.json WEIGHT")
    (tmp_path / "CMakeLists.txt").write_text(project)
    done = configure(tmp_path, tmp_path / "build", prefix)
    assert done.returncode == 1 and "`one` has unknown arguments: WEIGHT" in done.stderr
    (tmp_path / "CMakeLists.txt").write_text(project.replace("REQUIRED", "REQUIRED COMPONENTS x"))
    assert "no `x`" in configure(tmp_path, tmp_path / "build", prefix).stderr


@pytest.mark.large
@pytest.mark.parametrize("tool", ["cmake", "make"])
def test_example(prefix, tool, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(ROOT / "examples", tmp_path / "examples") / "embed"
    if tool == "cmake":
        assert configure(folder, folder, prefix).returncode == 0
        run("cmake", "--build", folder)
    else:
        make = ["make", "-C", folder, f"MLOWER={prefix}/bin/mlower", f"CFLAGS={' '.join(SANITIZE)}"]
        run(*make)
        run(*make, "--question")
    assert run(folder / "classify").stdout.endswith("after learning: 0 1 7 9\n")
