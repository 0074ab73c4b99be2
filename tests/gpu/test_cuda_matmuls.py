"""A GPU's matmuls with their neighbours: biases, epilogues, final places and batches of siblings."""

import re

import pytest
import torch
from binaries import description, loaded
from reference import load
from simulation import counters
from support import DEVICE, MLOWER, PROBE_RATE, TESTS, Case, run

pytestmark = [pytest.mark.numeric, pytest.mark.skipif(DEVICE == "cpu", reason="about GPU kernels")]


def exact_case(shapes, forward, folder, precision):
    """Every number is -1, 0 or 1, so rounding loses nothing while sums stay small."""
    parameters = {name: f"torch.randint(-1, 2, {shape}).float()" for name, shape in shapes.items()}
    doc = description(
        {"x": {"shape": [1], "dtype": "int64", "range": [1, 2]}},
        [*(f"{name} = self.{name}" for name in shapes), "a = a * x", *forward],
        {"parameters": parameters},
        loss="(output.flatten() * (torch.arange(output.numel()) ** 2 % 7 % 3 - 1)).sum()",
        optimizers=[{"type": "SGD", "lr": PROBE_RATE}],
    )
    return Case(doc, folder, flags=["--precision", precision], batches=1)


def launches(case, entry):
    dump = run(MLOWER, "dump", case.folder / "model.json", "--device", DEVICE, *case.flags).stdout
    step = dump.split(f"entry {entry}")[1].split("\n}")[0]
    return re.findall(r"launch (\w+?)_(?:line\d+_)?k\d+", step)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cublas_adds_the_bias_or_a_kernel_does(precision, tmp_path):
    shapes = {"a": [3, 7, 10], "w": [24, 10], "b": [24], "v": [5, 24], "c": [5]}
    forward = ["return F.linear(F.linear(a, w, b), v, c)"]
    case, out = exact_case(shapes, forward, tmp_path, precision), tmp_path / "out.safetensors"
    case.check_outputs()
    case.check_gradients(tolerance=1e-6)
    assert [name.split("_")[0] for name in launches(case, "infer")[-2:]] == ["matmul"] * 2

    infer = ["infer", *case.files, "--out", out]
    if counted := counters(case, *infer):
        fused = loaded(out)["output"]
        for call in ("cublasLtMatmulAlgoGetHeuristic", "cublasLtMatmul"):
            refused = counters(case, *infer, SIMULATED_GPU_FAIL=call)
            assert (counted["matmuls_with_bias"], refused["matmuls_with_bias"]) == (2, 0)
            assert torch.equal(loaded(out)["output"], fused)


@pytest.mark.parametrize(
    ("precision", "shifted"), [("fp32", ["matmuls3"]), ("tf32", ["matmul"] * 3)]
)
def test_what_cublas_takes_only_if_aligned(precision, shifted, tmp_path):
    """The sliced bias is added by a kernel, and shifted operands make no batch for tensor cores."""
    case = Case(load(TESTS / "gpu" / "alignment.json"), tmp_path, flags=["--precision", precision])
    case.check_outputs()
    matmuls = [name for name in launches(case, "infer") if name.startswith("matmul")]
    assert sorted(matmuls) == sorted([*shifted, "matmul_add", "matmuls3"])


def test_a_relu_after_a_matmul_keeps_a_nan(tmp_path):
    forward = ["return F.linear(a, w, b / (b * 0)).relu()"]
    exact_case({"a": [4, 6], "w": [16, 6], "b": [16]}, forward, tmp_path, "fp32").check_outputs()


def test_matmuls_write_into_their_final_place(tmp_path):
    shapes = {"a": [8, 12], "w": [12, 16], "v": [20, 12]}
    case = exact_case(shapes, ["return torch.cat([a @ w, (v @ a.T).T], 1)"], tmp_path, "fp32")
    case.check_outputs()
    assert launches(case, "infer")[-2:] == ["matmul", "matmul"]


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_siblings_are_one_call(precision, tmp_path):
    shapes = {"a": [4, 2, 8, 16]} | {f"w{i}": [2, 16, 24] for i in range(4)}
    heads = ", ".join(f"(a[{i}] @ w{i}).relu()" for i in range(4))
    case = exact_case(shapes, [f"return torch.stack([{heads}])"], tmp_path, precision)
    case.check_outputs()
    case.check_gradients(tolerance=1e-6)
    assert [name for name in launches(case, "train") if "matmul" in name] == ["matmuls4"] * 3


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_large_convolution_reads_its_windows_in_place(precision, tmp_path):
    shapes = {"a": [4, 8, 32, 32], "w": [8, 8, 3, 3], "b": [8]}
    forward = ["y = F.conv2d(a, w, b, padding=1).relu()", "return y.permute(0, 2, 3, 1)"]
    case = exact_case(shapes, forward, tmp_path, precision)
    case.check_outputs()
    case.check_gradients(tolerance=1e-6)
    assert launches(case, "infer")[-1].startswith("matmul_max")


@pytest.mark.parametrize(("channels", "tile"), [(64, "256 x 64"), (128, "128 x 128")])
def test_the_largest_tiles(channels, tile, tmp_path):
    shapes = {"a": [1, 8, (1 << 22) // channels + 1], "w": [channels, 8, 2]}
    case = exact_case(shapes, ["return F.conv1d(a, w).mT"], tmp_path, "bf16")
    case.check_outputs()
    flags = ["--device", DEVICE, *case.flags, "--format", "cuda"]
    assert f"tile of {tile}" in run(MLOWER, "dump", tmp_path / "model.json", *flags).stdout


def test_attention_needs_no_copy_on_either_side(tmp_path):
    forward = [
        "q, k, v = (a @ w).view(2, 9, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)",
        "y = F.scaled_dot_product_attention(q, k, v, scale=0.05)",
        "return y.transpose(1, 2).reshape(2, 9, 16) @ u",
    ]
    case = exact_case({"a": [2, 9, 4], "w": [4, 48], "u": [16, 8]}, forward, tmp_path, "bf16")
    case.check_gradients(tolerance=2e-2)
    step = launches(case, "train")
    assert step[step.index("attend") + 1].startswith("matmul")
    assert step[step.index("attend_key_grad") + 1].startswith("matmul")


def gemms(case):
    flags = ["--device", DEVICE, *case.flags, "--format", "cuda"]
    source = run(MLOWER, "dump", case.folder / "model.json", *flags).stdout
    return {tuple(map(int, sides)) for sides in re.findall(r"m (\d+), n (\d+), k (\d+)", source)}


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_ragged_sides_are_padded_with_zeros(precision, tmp_path):
    """A second step reads the padded copies that the first one's update wrote."""
    shapes = {"a": [70, 131], "w": [134, 131], "v": [66, 134]}
    forward = ["return F.linear(F.linear(a, w).clamp(-1.5, 1.5), v)"]
    case = exact_case(shapes, forward, tmp_path, precision)
    case.check_outputs()
    case.check_gradients(tolerance=1e-2)
    assert {(136, 70, 136), (66, 70, 136)} <= gemms(case)
    unbroken, resumed, checkpoint = (tmp_path / name for name in ("unbroken", "resumed", "c"))
    run(case.binary, "train", *case.files, "--steps", 2, "--save", unbroken)
    run(case.binary, "train", *case.files, "--steps", 1, "--checkpoint", checkpoint)
    resume = ["--data", case.data_file, "--resume", checkpoint]
    run(case.binary, "train", *resume, "--steps", 2, "--save", resumed)
    assert unbroken.read_bytes() == resumed.read_bytes()


@pytest.mark.parametrize(
    ("product", "ends"),
    [("a[:1001, :1003] @ w[:1003, :1002]", 2), ("a.T[:1001, :1003] @ w.T[:1003, :1002]", 3)],
)
def test_a_large_matmul_leaves_its_ragged_ends_to_further_calls(product, ends, tmp_path):
    forward = ["y = torch.zeros(1001, 1004)", f"y[:, :1002] = {product}", "return y"]
    case = exact_case({"a": [1004, 1004], "w": [1004, 1004]}, forward, tmp_path, "tf32")
    case.check_outputs()
    if counted := counters(case, "infer", *case.files, "--out", tmp_path / "out.safetensors"):
        assert counted["matmuls"] == 1 + ends


@pytest.mark.parametrize(("terms", "piece"), [(2400, 400), (2101, 256)])
def test_a_long_sum_with_one_tile_of_results_is_a_batch_of_pieces(terms, piece, tmp_path):
    case = exact_case({"a": [terms, 5], "w": [terms, 3]}, ["return a.T @ w"], tmp_path, "tf32")
    case.check_outputs()
    assert (3, 5, piece) in gemms(case)


def test_a_concat_within_a_concat_outlives_a_write_to_the_whole(tmp_path):
    forward = [
        "inner = torch.cat([a + 1, a * 2], 1)",
        "outer = torch.cat([inner, inner @ w, inner])",
        "outer[:2] = 5",
        "return outer @ w + (inner @ outer[:12]).sum()",
    ]
    case = exact_case({"a": [4, 6], "w": [12, 12]}, forward, tmp_path, "fp32")
    case.check_outputs()
    case.check_gradients(tolerance=1e-6)
