"""Sums that share a GPU kernel with what makes their terms: norms, and a loss with its gradient."""

import re

import pytest
from binaries import description
from support import DEVICE, MLOWER, PROBE_RATE, Case, run, write

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="about GPU kernels")


def model(shapes, forward, loss="(output * self.mix).sin().sum()", **keys):
    """`a` changes with the batch, and `mix` keeps a norm's gradient from being zero."""
    parameters = {name: f"torch.randn({shape})" for name, shape in shapes.items()}
    return description(
        {"x": {"shape": [1], "range": [1, 2]}},
        [*(f"{name} = self.{name}" for name in shapes), "a = a * x", *forward],
        {"parameters": parameters},
        loss=loss,
        optimizers=[{"type": "SGD", "lr": PROBE_RATE}],
        **keys,
    )


def kernels(doc, folder, precision="fp32"):
    """The text of each kernel that a training step launches by itself."""
    flags = ["--device", "cuda", "--precision", precision]
    dump = run(MLOWER, "dump", write(doc, folder), *flags).stdout
    texts = dict(re.findall(r"^kernel \w+ (\w+)(.*?)^}", dump, re.M | re.S))
    step = dump.split("entry train")[1].split("\n}")[0]
    return [texts[name] for name in re.findall(r"launch (\w+)\(", step)]


def piece_sums(doc, folder, precision="fp32"):
    counts = [text.count("reduce piece") for text in kernels(doc, folder, precision)]
    return [count for count in counts if count]


def layer_norm(rows, width):
    shapes = {"a": [2, rows // 2, width], "w": [width], "b": [width], "mix": [width]}
    return model(shapes, [f"return F.layer_norm(a, [{width}], w, b)"])


def two_convolutions(side, channels, batch):
    """A batch norm's sums follow the first in forward, and the second in backward."""
    shapes = {"a": [batch, 8, side, side], "v": [channels, 8, 3, 3], "u": [8, channels, 3, 3]}
    shapes |= {"w": [channels], "b": [channels], "mix": [side]}
    forward = [
        "y = F.batch_norm(F.conv2d(a, v, padding=1) + 3, None, None, w, b, training=True)",
        "return F.conv2d(y.tanh(), u, padding=1) / 64",
    ]
    return model(shapes, forward)


@pytest.mark.parametrize(
    ("rows", "width", "sums"), [(8192, 768, [3]), (512, 768, []), (8192, 8192, [])]
)
def test_when_a_row_kernel_sums_its_columns(rows, width, sums, tmp_path):
    """Too few rows would leave the GPU idle, and too many columns would not fit the registers."""
    assert piece_sums(layer_norm(rows, width), tmp_path) == sums


@pytest.mark.parametrize(("side", "count"), [(32, 2), (56, 2), (37, 0)])
def test_when_a_convolution_sums_its_channels(side, count, tmp_path):
    """Lines of 37 pixels fill no tile."""
    assert len(piece_sums(two_convolutions(side, 64, batch=32), tmp_path, "bf16")) == count


@pytest.mark.numeric
@needs_gpu
@pytest.mark.parametrize(("rows", "width"), [(2080, 1032), (16416, 130)])
def test_a_layer_norms_gradients(rows, width, tmp_path):
    doc = layer_norm(rows, width)
    assert piece_sums(doc, tmp_path)
    Case(doc, tmp_path, batches=1).check_gradients()


@pytest.mark.numeric
@needs_gpu
@pytest.mark.parametrize(
    ("precision", "side", "channels", "tolerance"),
    [("bf16", 28, 40, 4e-2), ("tf32", 8, 67, 5e-3), ("fp32", 64, 8, 1e-4)],
)
def test_a_batch_norm_between_convolutions(precision, side, channels, tolerance, tmp_path):
    doc = two_convolutions(side, channels, batch=1)
    assert len(piece_sums(doc, tmp_path, precision)) == 2
    Case(doc, tmp_path, flags=["--precision", precision], batches=1).check_gradients(tolerance)


def classifier(rows, classes):
    targets = {"label": {"shape": [rows], "dtype": "int64", "range": [0, classes]}}
    loss = "F.cross_entropy(output, label, ignore_index=3)"
    return model({"a": [rows, 8], "w": [8, classes]}, ["return a @ w"], loss, targets=targets)


@pytest.mark.parametrize("rows", [64, 8192])
def test_a_loss_and_its_gradient_read_the_logits_once(rows, tmp_path):
    over_logits = [text for text in kernels(classifier(rows, 1000), tmp_path) if "exp" in text]
    assert len(over_logits) == 1


@pytest.mark.numeric
@needs_gpu
def test_a_loss_with_its_gradient(tmp_path):
    Case(classifier(40, 4099), tmp_path, batches=1).check_training(steps=1)
