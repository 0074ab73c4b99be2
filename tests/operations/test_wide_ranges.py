"""Operations whose method follows a length or an argument's range, at each of their methods."""

import math

import pytest
import torch
import torch.nn.functional as F
from binaries import description, loaded, saved
from support import build, run


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def awkward(length):
    """Rows with many equal keys, with keys in order, and with all that is not finite."""
    x = normal(4, length)
    x[1], x[2] = x[1].round(), x[2].sort(descending=True).values
    x[3, 5:-1:2] = math.nan
    x[3, :4] = torch.tensor([math.inf, -0.0, 0, -math.inf])
    return x


def clustered(length):
    """Keys that lie far apart, but for clusters of every size that only their low bits tell apart."""
    return (normal(length).exp() * 3).long().clamp(max=120) * 2**56 + (normal(length) * 300).long()


# One stage, odd radices, each power of two in the last stage, Bluestein's method, and a split.
LENGTHS = [6, 17, 24, 62, 74, 128, 200, 243, 256, 499, 1001, 1024, 70_000]
TRANSFORMS = {
    f"fft_{n}": ("torch.view_as_real(torch.fft.fft(torch.view_as_complex(x)))", normal(2, n, 2))
    for n in LENGTHS
} | {
    "fft_of_doubles": ("torch.fft.irfft(torch.fft.rfft(x) * 1j)", normal(3, 360).double()),
    "fft_of_columns": ("torch.fft.rfft2(x).real", normal(48, 40)),
    "fft_of_equal_parts": ("torch.fft.fft(torch.complex(x, x)).imag", normal(32)),
}

# PyTorch's `topk` may take any of equal keys, so each has a stable sort beside it.
ORDERS = {
    "sort": ("x.argsort(stable=True)", None, awkward(300)),
    "sort_of_doubles": ("x.argsort(dim=1, descending=True, stable=True)", None, awkward(70).double()),
    "sort_of_a_long_row": ("x.argsort(stable=True)", None, (normal(9000) * 1e18).long()),
    "sort_of_clusters": ("x.argsort(stable=True)", None, clustered(3000)),
    "place_in_clusters": ("x.kthvalue(900).indices", "x.argsort(stable=True)[:, 899]", clustered(2000)[None]),
    "running_maximum": ("x.cummax(1).indices", None, awkward(301)),
    "running_count": ("x.cumsum(0)", None, (normal(9001) * 1e15).long()),
    "sort_of_bytes": ("x.argsort(descending=True, stable=True)", None, normal(99).abs().mul(50).byte()),
    "least_few": ("x.topk(3, largest=False).indices", "x.argsort(stable=True)[:, :3]", awkward(301)),
    "least_many": ("x.topk(70, largest=False).indices", "x.argsort(stable=True)[:, :70]", awkward(1301)),
    "early_place": ("x.kthvalue(9).indices", "x.argsort(stable=True)[:, 8]", awkward(517).double()),
}  # fmt: skip


def definite(*shape):
    x = normal(*shape, shape[-1]).double()
    return x @ x.mT + torch.eye(shape[-1])


def with_equal_rows(n):
    x = normal(n, n).double()
    x[n - 3] = x[1]
    return x


# These have more columns than one block.
MATRICES = {
    "inverse": ("x.inverse()", normal(2, 37, 37).double()),
    "determinant": ("x.det() / 1e20", normal(5, 37, 37).double()),
    "factor": ("torch.linalg.cholesky(x)", definite(2, 37)),
    "upper": ("torch.linalg.solve_triangular(x, x[0, :, :3], upper=True)", definite(2, 37)),
}


def ill_conditioned(n):
    """Symmetric, with eigenvalues from 1 down to 1e-12."""
    axes = torch.linalg.qr(normal(n, n).double()).Q
    return axes * torch.logspace(0, -12, n).double() @ axes.T


# What each solution leaves of its equation. A product with an inverse leaves a million times more.
RESIDUALS = {
    "solve": "x @ torch.linalg.solve(x, x[:, :3]) - x[:, :3]",
    "solve_gradient": "[x.T @ torch.autograd.grad(torch.linalg.solve(x, b), b, x[0])[0] - x[0]"
    " for b in [x[1].clone().requires_grad_()]][0]",
    "inv": "x @ x.inverse() - torch.eye(len(x))",
    "cholesky_solve": "x @ torch.cholesky_solve(x[:, :3], torch.linalg.cholesky(x)) - x[:, :3]",
}
SYSTEMS = {f"residual_of_{k}": (text, ill_conditioned(37)) for k, text in RESIDUALS.items()}

TINY = torch.logspace(-37, -0.31, 400)
FAR_APART = torch.logspace(-300, 300, 99, dtype=torch.float64)
SLOPE = "[torch.autograd.grad({}.sum(), y)[0] for y in [x.clone().requires_grad_()]][0]"
# Each element is within so many units in the last place of the result in float64.
FUNCTIONS = {
    "erfc": ("x.erfc()", torch.linspace(-5, 9, 2001), 8),
    "erfinv": ("x.erfinv()", torch.cat([TINY, 1 - TINY[-70:], torch.linspace(-1, 1, 999)]), 8),
    "ndtri": ("torch.special.ndtri(x)", torch.cat([TINY, 1 - TINY[-70:]]), 8),
    "ndtri_of_doubles": ("torch.special.ndtri(x)", TINY.double() ** 8, 16),
    "lgamma_below_zero": ("x.lgamma()", -TINY, 4),
    "hypot_of_doubles": ("x.hypot(x.roll(1))", FAR_APART, 4),
    "abs_of_doubles": ("torch.complex(x, x.roll(1)).abs()", FAR_APART, 4),
    "log_near_the_circle": ("torch.complex(x * 0 + 1, x).log().real", TINY[-30:], 4),
    "complex_log1p": ("torch.complex(x * 0 - 1, x).log1p().real", torch.cat([TINY, 1 / TINY]), 4),
    "slope_of_cosh": (SLOPE.format("y.cosh()"), TINY, 8),
    "slope_of_elu": (SLOPE.format("F.elu(y)"), -torch.arange(80.0), 8),
}

CASES = TRANSFORMS | MATRICES | SYSTEMS | {"singular": ("x.det()", with_equal_rows(29))}
CASES |= {k: (text, x) for k, (text, _, x) in ORDERS.items()}
CASES |= {k: (text, x) for k, (text, x, _) in FUNCTIONS.items()}


def in_pytorch(text, x):
    return eval(text, {"torch": torch, "F": F, "x": x.double() if x.is_floating_point() else x})


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide_ranges")
    data = {f"{name}_x": x for name, (_, x) in CASES.items()}
    forward = [f"x = {name}_x; {name} = {text}" for name, (text, _) in CASES.items()]
    ports = {
        name: {"shape": [*x.shape], "dtype": str(x.dtype).removeprefix("torch.")}
        for name, x in data.items()
    }
    forward = ["with torch.enable_grad():", *(f"    {line}" for line in forward)]
    doc = description(ports, [*forward, f"return {', '.join(CASES)}"], outputs=[*CASES])
    run(build(doc, folder), "infer", "--data", saved(data, folder), "--out", folder / "out")
    return loaded(folder / "out")


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(results, name):
    got, exact = results[name], in_pytorch(*TRANSFORMS[name])
    assert (got - exact).norm() < 5 * torch.finfo(got.dtype).eps * exact.norm()


@pytest.mark.parametrize("name", ORDERS)
def test_order(results, name):
    text, stable, x = ORDERS[name]
    assert torch.equal(results[name], in_pytorch(stable or text, x))


@pytest.mark.parametrize("name", MATRICES)
def test_matrix(results, name):
    torch.testing.assert_close(results[name], in_pytorch(*MATRICES[name]), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", SYSTEMS)
def test_residual(results, name):
    exact = in_pytorch(*SYSTEMS[name])
    assert results[name].norm() < 4 * exact.norm() + torch.finfo(exact.dtype).eps


def test_equal_rows_in_two_blocks_give_a_determinant_of_zero(results):
    assert results["singular"] == 0


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(results, name):
    text, x, units = FUNCTIONS[name]
    tolerance = units * torch.finfo(x.dtype).eps / 2
    torch.testing.assert_close(results[name].double(), in_pytorch(text, x), rtol=tolerance, atol=0)
