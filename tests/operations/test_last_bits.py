"""Where the last bit, a subnormal number or an infinity decides the result."""

import math

import pytest
import torch
import torch.nn.functional as F
from binaries import assert_equal, description, loaded, saved
from support import Case, build, run

pytestmark = pytest.mark.numeric


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def flat(*shape, axis=0):
    """Values that differ along one axis alone."""
    return normal(shape[axis]).view([-1] + [1] * (len(shape) - 1 - axis)).expand(shape)


def with_infinities(*shape):
    x = normal(*shape).round()
    x[0, 0, 0, 0], x[0, 5, 2, 2], x[-1, -1, -1, -1] = math.inf, -math.inf, -math.inf
    return x


# Whole weights and pixels make every sum exact.
TAPS = "(torch.arange(32 * 32 * 9) % 5 * 2 - 3.0).view(32, 32, 3, 3)"
# name: (an expression of `x`, its `x`). The results are equal to the bit.
EXACT = {
    "multiply_then_add": ("x[0] * x[1] + x[2]", normal(3, 999)),
    "pixels": ("(x * 127.5 + 127.5).byte()", torch.arange(256) / 127.5 - 1),
    "number_over_tensor": ("41 / x", normal(99)),
    "linspace": (
        "torch.cat([torch.linspace(-3, 3, 61), torch.linspace(x[0], x[1], 50)])",
        normal(2),
    ),
    "identity_grid": ("F.affine_grid(x, [1, 1, 28, 23], False)", torch.eye(2, 3)[None]),
    "equal_integers": ("(x.long() + 1).isclose(x.long(), 0, 0)", torch.tensor([2.0**24])),
    "overflowing_rows": ("F.layer_norm(x, [300])", normal(4, 300) * 1e33),
    "argmax": ("(x * x[0] + x[:, :1]).argmax(0)", normal(2048, 64)),
    "subnormal_arithmetic": ("x * 1e-40 + 1e-45", normal(99)),
    "subnormal_epilogue": ("(x.round() @ x.round().T).relu() + 1e-45", normal(48, 32)),
    "no_spread": ("torch.stack([x.std(1), x.double().var(1), x.var(1)])", flat(40, 6)),
    "flat_rows": ("F.layer_norm(x, [768], eps=1e-12)", flat(9, 768)),
    "phase": ("torch.fft.rfft(x)[:, [0, -1]].angle()", normal(9, 20)),
    "phase_of_factors": ("torch.fft.rfft2(x)[:, ::2, [0, -1]].angle()", normal(9, 4, 134)),
    "nearest": ("F.interpolate(x, scale_factor=2.004)", normal(1, 1, 100, 30)),
    "nearest_small": ("F.interpolate(x, scale_factor=2.03)", normal(1, 1, 30, 30)),
    "nearest_line": ("F.interpolate(x, scale_factor=1.03)", normal(1, 1, 30)),
    "infinite_pixels": (f"F.conv2d(x, {TAPS})", with_infinities(2, 32, 9, 10)),
    "transposed": (f"F.conv_transpose2d(x, {TAPS}, padding=1)", with_infinities(2, 32, 7, 8)),
    "infinite_taps": (f"F.conv2d({TAPS}.view(1, 32, 16, 18), x)", with_infinities(32, 32, 3, 3)),
}
CLOSE = {
    "subnormal_epsilon": ("(x + 1e-45).log()", torch.tensor([0.0, 1])),
    "subnormal_power": ("x.exp().log()", torch.linspace(-92, -86, 9)),
    "small_spread": ("x / x.std(1, keepdim=True)", normal(4, 100) * 1e-21),
    "large_scores": ("(x * x[0] + x[:, :1]).logsumexp(0)", normal(3000, 40) * 1e10),
    "antialias": (
        "F.interpolate(x, None, (1.01, 1.5), 'bicubic', antialias=True)",
        normal(1, 1, 14, 14),
    ),
    "singular_triangle": (
        "torch.linalg.solve_triangular(x, x + 1, upper=False).nan_to_num(0, 0, 0)",
        torch.tensor([[2.0, 5], [1, 0]]),
    ),
}
# PyTorch leaves a rounding error in this one.
FLAT_CHANNELS = "F.batch_norm(x, None, None, training=True, eps=1e-12)", flat(64, 3, 999, axis=1)
CASES = EXACT | CLOSE | {"flat_channels": FLAT_CHANNELS}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("last_bits")
    data = {f"{name}_x": x for name, (_, x) in CASES.items()}
    forward = [f"x = {name}_x; {name} = {text}" for name, (text, _) in CASES.items()]
    ports = {name: {"shape": [*x.shape]} for name, x in data.items()}
    doc = description(ports, [*forward, f"return {', '.join(CASES)}"], outputs=[*CASES])
    run(build(doc, folder), "infer", "--data", saved(data, folder), "--out", folder / "out")
    return loaded(folder / "out")


@pytest.mark.parametrize("name", EXACT | CLOSE)
def test_result_is_pytorchs(results, name):
    text, x = CASES[name]
    tolerances = {"rtol": 1e-5, "atol": 1e-5} if name in CLOSE else {}
    expected = eval(text, {"torch": torch, "F": F, "x": x.clone()})
    assert_equal(results[name], expected, **tolerances)


def test_a_channel_of_equal_values_normalizes_to_zero(results):
    assert results["flat_channels"].count_nonzero() == 0


def test_a_maximum_keeps_its_gradient_where_two_kernels_compute_its_operand(tmp_path):
    module = {"parameters": {"gain": "torch.randn(40)", "shift": "torch.randn(3000, 1)"}}
    forward = ["scaled = x * self.gain", "return (scaled + self.shift).amax(0) + scaled.mean()"]
    training = {"loss": "output.sum()", "optimizers": [{"type": "SGD", "lr": 1}]}
    doc = description({"x": {"shape": [3000, 40]}}, forward, module, **training)
    Case(doc, tmp_path).check_gradients()


def trained(parameters, loss, optimizer, folder, x=(1.0,)):
    """The checkpoint after a step for each of `x`."""
    module = {"parameters": {name: f"torch.tensor({rows})" for name, rows in parameters.items()}}
    training = {"loss": "output.sum()", "optimizers": [optimizer]}
    binary = build(
        description({"x": {"shape": [1]}}, [f"return {loss}"], module, **training), folder
    )
    files = ["--data", saved({"x": torch.tensor(x)}, folder), "--checkpoint", folder / "checkpoint"]
    run(binary, "train", *files)
    return loaded(folder / "checkpoint")


def test_a_singular_determinant_has_its_cofactors_as_gradient(tmp_path):
    w = torch.tensor([[[1.0, 2, 3], [2, 4, 6], [1, 0, 1]], [[0, 0, 2], [0, 3, 1], [0, 0, 0]]])
    w = torch.cat([w, torch.zeros(1, 3, 3)])
    got = trained({"w": w.tolist()}, "self.w.det() * x", {"type": "SGD", "lr": 1}, tmp_path)
    cofactors = torch.linalg.cross(w.roll(-1, 1), w.roll(-2, 1))
    torch.testing.assert_close(w - got["w"], cofactors)


def test_adam_without_memory_and_gradients_of_zero(tmp_path):
    terms = "self.a.clone().fill_(1) + self.b.clone().copy_(x) + x.copysign(self.c)"
    optimizer = {"type": "AdamW", "lr": 0.5, "weight_decay": 0.5, "betas": [0.0, 0.9]}
    parameters = {name: [1.0] for name in "wabc"}
    got = trained(parameters, f"x * self.w + {terms}", optimizer, tmp_path, [1e3, 1e-5])
    assert_equal(got["w.exp_avg"], torch.tensor([1e-5]))
    assert [got[name].item() for name in "abc"] == [0.75**2] * 3
