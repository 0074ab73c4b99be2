"""What a CUDA build needs no GPU for: NVIDIA's declarations, the source, and the machine code."""

import re

import pytest
from support import MLOWER, MODELS, ROOT, TESTS, WORKLOADS, attempt, run, settings
from toolkit import TOOLKIT, spills, toolkit_file

DECLARATIONS = ROOT / "runtime" / "cuda"
DIGITS = MODELS / "digits.json"

HOLD_AGAINST_HEADERS = """
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>
#include <nvrtc.h>
#define SPELLED(name) #name
#define TYPE(name, type) \\
    _Static_assert(sizeof(name) == sizeof(type) && \\
                   __builtin_classify_type((name)0) == __builtin_classify_type((type)0), #name);
#define CONSTANT(name, value) _Static_assert(name == value, #name);
#define CALL(result, name, suffix, parameters) \\
    _Static_assert(__builtin_types_compatible_p(__typeof__(&name), result(*) parameters), #name); \\
    _Static_assert(__builtin_strcmp(SPELLED(name), #name suffix) == 0, #name);
#include "driver.def"
#include "cublas.def"
#include "nvrtc.def"
_Static_assert(sizeof(cublasLtMatmulAlgo_t) == 64 && sizeof(cublasLtMatmulHeuristicResult_t) == 96 &&
               __builtin_offsetof(cublasLtMatmulHeuristicResult_t, state) == 72, "as in nvidia.h");
#if __has_include(<nccl.h>)
#include <nccl.h>
#include "nccl.def"
#endif
"""


def dump(model, form, *flags):
    return run(MLOWER, "dump", model, "--device", "cuda", "--format", form, *flags).stdout


@pytest.mark.quick
def test_declarations_match_the_headers(tmp_path):
    source = tmp_path / "declarations.c"
    source.write_text(HOLD_AGAINST_HEADERS)
    run("cc", "-fsyntax-only", "-isystem", TOOLKIT / "include", "-I", DECLARATIONS, source)


@pytest.mark.parametrize(
    ("rows", "library"),
    [("driver", "stubs/libcuda.so"), ("cublas", "libcublas.so.1?"), ("nvrtc", "libnvrtc.so.1?")],
)
def test_libraries_export_every_call(rows, library):
    text = (DECLARATIONS / f"{rows}.def").read_text()
    wanted = {a + b for a, b in re.findall(r'^CALL\([^,]+, (\w+), "(\w*)"', text, re.MULTILINE)}
    listing = run("nm", "--dynamic", "--defined-only", toolkit_file(library)).stdout
    if rows == "cublas":
        assert "libcublasLt.so" in run("readelf", "--dynamic", toolkit_file(library)).stdout
        listing += run("nm", "-D", "--defined-only", toolkit_file("libcublasLt.so.1?")).stdout
    assert len(wanted) == text.count("\nCALL(")
    assert wanted - set(re.findall(r" (\w+)(?:@.*)?$", listing, re.MULTILINE)) == set()


@pytest.mark.quick
def test_source_can_be_read_without_cuda(monkeypatch, tmp_path):
    monkeypatch.setenv("MLOWER_CUDA_LIBRARIES", str(tmp_path))
    source = dump(DIGITS, "cuda")
    assert "#include" not in source and "sort_by" not in source
    assert source.count("__global__") == source.count("__launch_bounds__") > 0
    assert re.search(r"// Line \d+: .*F\.cross_entropy\(logits, label\)", source)
    assert re.search(r"cuBLAS gemm TN in f32, m 128, n 50, k 64\n", source)
    assert "const i64 row" not in source


def test_vectors_become_16_byte_accesses():
    ptx = dump(DIGITS, "ptx", "--arch", "sm_90,sm_80")
    assert ".target sm_80" in ptx
    assert re.search(r"ld\.global(\.nc)?\.v4\.[fb]32", ptx)
    assert re.search(r"st\.global\.v4\.[fb]32", ptx)
    assert not re.search(r"\b(atom|red)\.\S*\.f(32|64)", ptx)


def test_huge_tensors_get_wide_indices():
    source = dump(DIGITS, "cuda", *settings({"batch": 2**24, "hidden": 512}))
    assert "const i64 row = (i64(block" in source


def test_missing_nvrtc(monkeypatch, tmp_path):
    monkeypatch.setenv("MLOWER_CUDA_LIBRARIES", str(tmp_path))
    done = attempt(MLOWER, "build", DIGITS, "--device", "cuda", "-o", tmp_path / "model")
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "error[toolchain]: NVRTC is missing" in done.stderr
    assert "help: install the CUDA toolkit" in done.stderr
    assert "NVRTC is missing" in attempt(MLOWER, "doctor").stdout


def test_unknown_architecture(tmp_path):
    flags = ["--device", "cuda", "--arch", "sm_80,sm_11", "-o", tmp_path / "model"]
    done = attempt(MLOWER, "build", DIGITS, *flags)
    assert done.returncode == 1 and "`sm_11`" in done.stderr and "sm_90" in done.stderr


def test_tensor_cores_need_sm_80(tmp_path):
    flags = ["--device", "cuda", "--precision", "bf16", "--arch", "sm_75", "-o", tmp_path / "model"]
    done = attempt(MLOWER, "build", DIGITS, *flags)
    assert done.returncode == 1 and "error[unsupported]: sm_75 has no tf32 or bf16" in done.stderr


def training_step(workload, **consts):
    """The launches of a workload in bf16, and the bytes of its temporaries."""
    model, sizes = WORKLOADS[workload]
    flags = ["--precision", "bf16", *settings(sizes["cuda"] | consts)]
    step = dump(MODELS / f"{model}.json", "ir", *flags).split("entry train")[1].split("\n}")[0]
    return re.findall(r"launch (\w+\(.*)", step), int(
        re.search(r"scratch cuda:0 bytes=(\d+)", step)[1]
    )


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_no_launch_passes_a_written_buffer_twice(precision):
    """Every parameter is `__restrict__`. A joined launch's members each have their own."""
    for model in MODELS.glob("*.json"):
        schedule = dump(model, "ir", "--precision", precision)
        launches = re.findall(r"launch (?!joined|matmuls\d)\w+\((.*)\) cuda", schedule)
        assert launches
        for arguments in launches:
            buffers = [argument.removeprefix("&") for argument in arguments.split(", ")]
            written = re.findall(r"&([^,]+)", arguments)
            assert [name for name in written if buffers.count(name) > 1] == [], model.name


def test_cost_of_gpt2():
    (launches, scratch), (fewer, _) = training_step("gpt"), training_step("gpt", depth=6)
    assert len(launches) - len(fewer) <= 6 * 23
    assert sum(".exp_avg" in launch for launch in launches) <= 5
    assert scratch < 4 << 30


def test_a_recurrence_copies_no_weights_and_no_gates():
    launches, scratch = training_step("word_lm")
    moved = sum(int(re.search(r"bytes=(\d+)", launch)[1]) for launch in launches)
    assert moved < 3.9e9 and scratch < 350e6


def test_siblings_share_their_launches():
    assert len(training_step("step_heads")[0]) <= 10
    assert len(training_step("complex_attention")[0]) < 250


def test_convolutions_store_no_windows():
    """Those of one layer alone would take 288 MiB, and there are nineteen layers."""
    assert training_step("resnet")[1] < 2 << 30


def test_builds_repeat(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        flags = ["--device", "cuda", "--arch", "sm_80,sm_90", "-o", tmp_path / name / "model"]
        run(MLOWER, "build", TESTS / "embedding" / "line.json", *flags)
    assert (tmp_path / "first/model").read_bytes() == (tmp_path / "second/model").read_bytes()


@pytest.mark.large
@pytest.mark.parametrize(
    ("workload", "precision", "architecture"),
    [("gpt", "bf16", "sm_90"), ("resnet", "tf32", "sm_80"), ("gcn", "fp32", "sm_100")],
)
def test_no_kernel_spills(workload, precision, architecture):
    model, sizes = WORKLOADS[workload]
    # Further layers only repeat the kernels, in other groups.
    shallow = {name: 1 if name == "depth" else size for name, size in sizes["cuda"].items()}
    flags = ["--precision", precision, *settings(shallow)]
    source = dump(MODELS / f"{model}.json", "cuda", *flags)
    assert spills(source, architecture) == {}
