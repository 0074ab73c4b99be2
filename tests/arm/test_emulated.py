"""Programs for AArch64, under QEMU. This is a sample: `scripts/test arm` runs more."""

import math
import re

import pytest
import torch
from binaries import assert_equal, description, lines, loaded, network, refused, saved
from needs import needs_arm
from reference import Reference, load
from support import ARM, EMULATOR, MLOWER, MODELS, Case, build, run, write

pytestmark = needs_arm

FOR_ARM = ["--target", ARM]


@pytest.mark.parametrize(("name", "cpu"), [("gpt", "generic"), ("resnet", "neoverse-v2")])
def test_a_model_agrees_with_pytorch(name, cpu, tmp_path):
    doc = load(MODELS / f"{name}.json")
    doc["consts"] |= {"dropout": 0} if "dropout" in doc["consts"] else {}
    case = Case(doc, tmp_path, flags=[*FOR_ARM, "--cpu", cpu], batches=1)
    case.check_outputs()
    case.check_training(steps=1)


def test_where_the_processors_differ(tmp_path):
    """NaN in a maximum, conversions out of range, and subnormal numbers beside a matmul."""
    edges = [math.nan, math.inf, -math.inf, 0, -0.0, 1e-40, -1.5, 200.5, 3e9, -3e9, 1e30]
    data = {"x": torch.tensor(edges).repeat(8, 3), "w": torch.ones(33, 24)}
    results = {
        "larger": "torch.maximum(x, x.flip(1))",
        "smaller": "torch.minimum(x, x.flip(1))",
        "largest": "x[:, 1:12].amax(1)",
        "clamped": "x.clamp(-1, 1).relu()",
        "tiny": "x * 0.5 + 1e-45",
        "tiny_after_matmul": "(w @ -w.T).relu() + 1e-45",
    }
    # PyTorch leaves these to the processor, and mlower gives the same on each.
    conversions = {"ints": "x.int()", "longs": "x.long()", "octets": "x.byte()"}
    texts = results | conversions
    ports = {name: {"shape": [*x.shape]} for name, x in data.items()}
    doc = description(ports, [f"return {', '.join(texts.values())}"], outputs=[*texts])
    for name, flags in [("here", []), ("arm", FOR_ARM)]:
        files = ["--data", saved(data, tmp_path), "--out", tmp_path / f"{name}.out"]
        run(build(doc, tmp_path, name, flags), "infer", *files)
    got = loaded(tmp_path / "arm.out")
    assert_equal(got, loaded(tmp_path / "here.out"))
    for name, text in results.items():
        assert_equal(got[name], eval(text, {"torch": torch, **data}))


def test_a_checkpoint_resumes_on_the_other_processor(tmp_path):
    """Moments, buffers, state, the order of the data and dropout's numbers all carry over."""
    doc = network()
    here, arm = build(doc, tmp_path, "here"), build(doc, tmp_path, "arm", FOR_ARM)
    data = saved(Reference(doc).sample(5), tmp_path, "data")

    def train(name, *binaries):
        checkpoint, log = tmp_path / f"{name}.checkpoint", tmp_path / f"{name}.log"
        flags = ["--data", data, "--shuffle", "--checkpoint", checkpoint, "--log", log]
        for i, binary in enumerate(binaries):
            steps = 12 * (i + 1) // len(binaries)
            run(binary, "train", *flags, "--steps", steps, *(["--resume", checkpoint] if i else []))
        return loaded(checkpoint), [line["loss"] for line in lines(log)]

    whole, whole_losses = train("whole", here)
    shared, shared_losses = train("shared", here, arm, here)
    assert len(whole_losses) == 12 and shared_losses == pytest.approx(whole_losses, rel=1e-4)
    assert_equal(shared, whole, rtol=1e-3, atol=1e-5)


def test_threads_give_the_same_bits(tmp_path):
    doc = load(MODELS / "digits.json", hidden=256)
    binary, data = build(doc, tmp_path, flags=FOR_ARM), saved(Reference(doc).sample(1), tmp_path)
    for threads in "13":
        run(binary, "train", "--data", data, "--threads", threads, "--save", tmp_path / threads)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()


def test_a_program_names_the_instructions_that_the_core_lacks(tmp_path):
    def on(core, binary):
        return [*EMULATOR, "-cpu", core, tmp_path / binary, "bench", "--steps", 1]

    model = write(network(), tmp_path)
    for cpu in ("generic", "cortex-a76", "neoverse-v2"):
        run(MLOWER, "build", model, *FOR_ARM, "--cpu", cpu, "-o", tmp_path / cpu)
    run(*on("cortex-a53", "generic"))
    run(*on("neoverse-n1", "cortex-a76"))
    refused(["`cortex-a76`", "lacks dotprod", "--cpu"], *on("cortex-a53", "cortex-a76"))
    refused(["`neoverse-v2`", "lacks i8mm, bf16"], *on("neoverse-n1", "neoverse-v2"))


def test_a_tile_multiplies_by_lanes_of_its_left_operand():
    flags = [*FOR_ARM, "--set", "batch=128", "--set", "hidden=384", "--format", "asm"]
    assembly = run(MLOWER, "dump", MODELS / "digits.json", *flags).stdout
    tiles = "".join(re.findall(r"^tile_.*?^\.Lfunc_end", assembly, re.MULTILINE | re.DOTALL))
    assert set(re.findall(r"fmla\t.*\.s\[(\d)\]", tiles)) == set("0123") and "ld1r" not in tiles


@pytest.mark.parametrize(
    ("flag", "form", "cpu", "instruction"),
    [
        ("--quantize", "int8", "generic", "smull"),
        ("--quantize", "int8", "neoverse-n1", "sdot"),
        ("--quantize", "int8", "neoverse-v2", "usdot"),
        ("--quantize", "bf16", "neoverse-n1", "fmla"),
        ("--quantize", "bf16", "neoverse-v2", "bfdot"),
        ("--cpu-precision", "bf16", "neoverse-n1", "fmla"),
        ("--cpu-precision", "bf16", "neoverse-v2", "bfdot"),
    ],
)
def test_narrow_matmuls_are_exact_on_numbers_that_need_no_rounding(
    flag, form, cpu, instruction, tmp_path
):
    """Each block of 32 has 127 in it, so its scale is 1. Two rows give the largest products."""
    torch.manual_seed(0)
    x, weight = (
        torch.randint(-63, 64, (13, 100)).float(),
        torch.randint(-127, 128, (40, 100)).float(),
    )
    x[0, ::2], x[0, 1::2], weight[0, ::2], weight[0, 1::2] = 127, -127, 127, -127
    x[:, ::32], x[:, 1::32], weight[:, ::32] = 127, -127, 127
    weight[1] = -weight[0]
    layer = {"type": "Linear", "in_features": 100, "out_features": 40, "bias": False}
    doc = {"mlower": 1, "model": layer, "inputs": {"x": {"shape": [13, 100]}}}
    flags = [*FOR_ARM, "--cpu", cpu, flag, form]
    files = [
        "--data",
        saved({"x": x}, tmp_path),
        "--weights",
        saved({"weight": weight}, tmp_path, "w"),
    ]
    run(build(doc, tmp_path, flags=flags), "infer", *files, "--out", tmp_path / "out")
    assert_equal(loaded(tmp_path / "out")["output"], x @ weight.T)
    assert (
        f"\t{instruction}\t"
        in run(MLOWER, "dump", write(doc, tmp_path), *flags, "--format", "asm").stdout
    )
