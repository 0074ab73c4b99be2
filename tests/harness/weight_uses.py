"""One model that reads its weights in every way that inference packs, and in some that it cannot."""

import torch
import torch.nn.functional as F

# name: (its weights' shapes, its result). `x` is [rows, 70], and `image` [2, 6, 7, 7].
USES = {
    "linear": ({"a": [45, 70]}, "F.linear(x, a) + 1"),
    "aligned": ({"b": [96, 64]}, "F.linear(x[:, :64], b).relu()"),
    "transposed": ({"c": [70, 48]}, "x @ c"),
    "first": ({"d": [40, 70]}, "d @ x.T"),
    "heads_of_48": ({"e": [96, 70]}, "F.linear(x, e).view(-1, 2, 48).transpose(0, 1) * 2"),
    "heads_of_32": ({"f": [96, 70]}, "F.linear(x, f).view(-1, 3, 32).transpose(0, 1) * 2"),
    "parts": ({"g": [96, 70]}, "F.linear(x, g[:32]) - F.linear(x, g[64:])"),
    "odd_parts": ({"h": [90, 70]}, "F.linear(x, h[:45]) - F.linear(x, h[45:])"),
    "experts": ({"i": [3, 70, 40]}, "torch.bmm(x.expand(3, -1, -1), i)"),
    "convolution": ({"j": [40, 6, 3, 3]}, "F.conv2d(image, j, padding=1)"),
    "groups": ({"k": [96, 2, 3, 3]}, "F.conv2d(image, k, stride=2, groups=3)"),
    "embedding": ({"l": [50, 37]}, "F.embedding(ids, l)"),
    "tied": ({"m": [45, 70]}, "F.linear(x, m).sum(1, keepdim=True) + F.embedding(ids, m)"),
    "tied_panels": ({"n": [64, 70]}, "F.linear(x, n)[:, :1] + F.embedding(ids, n)"),
    "both_ways": ({"o": [70, 70]}, "x @ o + F.linear(x, o)"),
    "also_summed": ({"p": [33, 70]}, "F.linear(x, p) + p.sum(1)"),
    "one_row": ({"q": [35, 70]}, "F.linear(x[0], q)"),
    "large": ({"s": [512, 70]}, "F.linear(x, s).relu()"),
    "odd_depth": ({"r": [32, 69]}, "F.linear(x[:, :69], r)"),
}
SHAPES = {name: shape for shapes, _ in USES.values() for name, shape in shapes.items()}
MOST_ROWS = 80


def description(varies=True):
    statements = [f"{name} = self.{name}" for name in SHAPES]
    statements += [f"{name} = {result}" for name, (_, result) in USES.items()]
    return {
        "mlower": 1,
        "consts": {"rows": 5},
        **({"sizes": {"rows": {"min": 1, "max": MOST_ROWS}}} if varies else {}),
        "modules": {
            "Uses": {
                "parameters": {name: f"torch.randn({shape})" for name, shape in SHAPES.items()},
                "inputs": ["x", "image", "ids"],
                "forward": [*statements, f"return {', '.join(USES)}"],
            }
        },
        "model": {"type": "Uses"},
        "inputs": {
            "x": {"shape": ["rows", 70]},
            "image": {"shape": [2, 6, 7, 7]},
            "ids": {"shape": ["rows"], "dtype": "int64", "range": [0, 45]},
        },
        "outputs": list(USES),
    }


def weights():
    torch.manual_seed(0)
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


def exact_inputs(rows):
    """Of -1, 0 and 1, with no two neighbours alike but zeros: no form rounds these."""

    def numbers(*shape):
        signs = torch.randint(0, 2, (*shape[:-1], shape[-1] // 2, 1)) * 2 - 1
        return (
            (signs * torch.tensor([1.0, -1.0])).flatten(-2) * torch.randint(0, 2, shape)
        ).float()

    image = numbers(2, 7, 7, 6).permute(0, 3, 1, 2).contiguous()
    return {"x": numbers(rows, 70), "image": image, "ids": torch.randint(0, 45, (rows,))}


def check(got, state, inputs):
    """Compares the model's outputs with PyTorch's in float64."""
    names = {k: v.double() if v.is_floating_point() else v for k, v in (state | inputs).items()}
    for name, (_, result) in USES.items():
        exact = eval(result, {"torch": torch, "F": F}, names)
        torch.testing.assert_close(got[name].double(), exact, rtol=1e-5, atol=2e-4, msg=name)
