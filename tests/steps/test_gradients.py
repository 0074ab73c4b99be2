"""`torch.autograd.grad` and a module's `backward` against PyTorch, in inference and in training."""

import pytest
import torch
from binaries import description, loaded, refused, saved
from support import DEVICE, MLOWER, Case, build, run, write
from written_steps import NET, adam, describe, mlp

pytestmark = pytest.mark.numeric

MODULES = {
    "Reverse": {
        "inputs": ["x", "gain"],
        "forward": ["return x.view_as(x)"],
        "backward": {"inputs": ["slope"], "body": ["return -gain * slope.clamp(-0.3, 0.3), None"]},
    },
    # Its backward is not its derivative, and uses a result, an argument and a variable.
    "Odd": {
        "inputs": ["x", "scale"],
        "forward": ["sign = x > 0", "grown = (x * scale).exp()", "return grown"],
        "backward": {
            "inputs": ["slope"],
            "body": ["return slope * grown * sign, slope * x.sin()"],
        },
    },
    "Several": {
        "inputs": ["x"],
        "forward": ["return x.sin().T, x.argmax(1), x.double().sum(0), x.cos()"],
        "backward": {
            "inputs": ["a", "index", "b", "unused"],
            "body": ["return a.T * x * 2 + b + unused + index[:, None]"],
        },
    },
}
LAYERS = NET | {name.lower(): {"type": name} for name in MODULES}

# Each sets `result`. `x` is a leaf, and `slope(y, x)` a gradient that has a gradient itself.
# fmt: off
CASES = {
    "third_order": ["result = slope(slope(slope(self.net(x), x).sin(), x)[:, 1], x)"],
    "slices_of_a_leaf": [
        "left, right = x[:, :2], x[:, 1:4]",
        "u = self.net(torch.cat([left, right], 1)) * x[:, :3]",
        "result = slope(slope(u, right) * left.sum(), left)"],
    "a_clone_is_not_its_source": [
        "h = self.net(x)", "copy, same = h.clone(), h.view(8, 3)",
        "u = h.sin() * copy.square() * same.T.T.exp()",
        "result = slope(u, copy) + slope(u, h) * 3 + slope(u, same) * 7"],
    "a_call_that_returns_its_input": [
        "h = self.net(x)", "same = [h.flatten(1), torch.broadcast_tensors(h, h[0])[0], h.to(x)]",
        "free = x.to(device)", "u = h.sin() * same[2] * x[:, :3]",
        "result = sum(slope(u, y) for y in same) + slope(u, free)[:, :3]"],
    "gradients_of_zero_and_none": [
        "h = self.net(x)", "sign = h[:3].slogdet().sign",
        "assert torch.autograd.grad(sign, x, allow_unused=True, retain_graph=True)[0] is None",
        "assert h.norm(0).requires_grad and not torch.linspace(h[0, 0], 1, 3).requires_grad",
        "flat = [torch.ones_like(h).greater_(h), h.clone().eq_(1), h[:3].matrix_power(0), F.pdist(h, 0)]",
        "flat.append(torch.addmm(h[:3], torch.eye(3), torch.eye(3), beta=0))",
        "result = sum(slope(y, x) for y in flat) + x"],
    "a_constant_gradient": [
        "w, spare = self.net[0].weight, torch.ones(8, 5, requires_grad=True)",
        "y = (x * 2).cumsum(0)[1:].sum() + spare.square().sum()",
        "constant, varying = torch.autograd.grad(y, [x, spare], create_graph=True)",
        "seeded, = torch.autograd.grad(x * 2, x, spare, create_graph=True)",
        "found = [constant, constant + 1, varying, seeded, slope(x @ w.T, x), slope(x @ w.detach().T, x)]",
        "found.append(slope(F.leaky_relu(x), x))",
        "flags = [[g.requires_grad, g.is_leaf] for g in found]",
        "result = slope(constant.requires_grad_().sin(), constant)[:7, :2] + torch.tensor(flags) + x[0, 0]"],
    "a_result_that_is_laid_out_anew": [
        "h = x.T * self.net[0].weight[0, :, None]", "result = slope(h.flatten()[3:].exp(), h)"],
    "on_the_way_of_an_earlier_gradient": [
        "h = self.net[0](x)", "t = h.tanh().clone()", "first = slope(t.sin(), x)",
        "result = slope(first.square(), t) + slope(first.square(), h)"],
    "after_writes": [
        "h = self.net(x) * 1", "early = h.sum()", "h[:, 0] = x[:, 0]", "h.mul_(2)",
        "result = slope(h.tanh() + early, h) + slope(h.tanh() + early, x)[:, :3]"],
    "several_outputs_and_seeds": [
        "h = self.net(x)",
        "ys, seeds = [h.sin(), x.square().sum(), h], [h.cos(), None, x[:, :3]]",
        "spare = torch.ones(2, requires_grad=True)",
        "dx, dw, none = torch.autograd.grad(",
        "    ys, [x, self.net[0].weight, spare], seeds, create_graph=True, allow_unused=True)",
        "assert none is None and spare.is_leaf and not h.is_leaf",
        "result = dx * dw.sum(0)"],
    "no_graph_and_detach": [
        "h = self.net(x)",
        "plain, = torch.autograd.grad(h.square().sum(), x, retain_graph=True)",
        "assert not plain.requires_grad",
        "result = slope(h * h.detach(), x) * plain"],
    "an_expanded_leaf": [
        "row = torch.ones(5).expand(8, 5).requires_grad_()",
        "result = slope(self.net(row * x), row)"],
    "complex": [
        "z = torch.complex(self.net(x), x[:, :3])",
        "result = torch.view_as_real(slope((z * z.exp()).abs(), z))"],
    "products_with_zeros": [
        "h = self.net(x) + x[:, :3]", "h = h - h.detach() * (x[:, 2:] > 0)",
        "result = slope(slope(h.prod(1).sum() + h.cumprod(1).sum(), h).sin(), h)"],
    "own_gradient": ["result = slope(self.reverse(self.net(x), 0.5).square(), x)"],
    "own_gradient_of_a_result": [
        "h = self.net(x)", "result = slope(slope(self.odd(h, h[0]).sin(), x).square(), x)"],
    "own_gradient_of_several": [
        "a, index, b, _ = self.several(self.net(x))",
        "result = slope(a.square().sum() + b.sin().sum().float(), x) + index[:, None]"],
}
# fmt: on


@pytest.mark.large
def test_gradients(tmp_path):
    """Each case is an output of inference, and a figure of a step that goes through it again."""
    slope = "return torch.autograd.grad(y.sum(), x, create_graph=True)[0]"
    methods = {"slope": {"inputs": ["y", "x"], "body": [slope]}}
    for name, body in CASES.items():
        start = ["x, slope = x.clone().requires_grad_(), self.slope"]
        methods[name] = {"inputs": ["x"], "body": [*start, *body, "return result"]}
    calls = ", ".join(f"self.{name}(x)" for name in CASES)
    step = [
        f"figures = {{k: v.sin().mean() for k, v in zip({[*CASES]}, self(x))}}",
        "loss = sum(figures.values())",
        "loss.backward()",
        "opt.step()",
        "return dict(figures, loss=loss)",
    ]
    forward = ["with torch.enable_grad():", f"    return {calls}"]
    doc = describe(LAYERS, [adam("opt")], *step, forward=forward, methods=methods)
    doc["modules"] |= MODULES
    case = Case(doc | {"outputs": [*CASES]}, tmp_path)
    case.check_outputs()
    case.check_steps(steps=2)


def test_an_input_that_two_devices_use(tmp_path):
    layers = NET | {"host": mlp(5, 3, device="cpu"), "odd": {"type": "Odd"}}
    forward = [
        "with torch.enable_grad():",
        "    x = x.requires_grad_()",
        "    u = self.odd(self.net(x), torch.tensor(0.5)) * self.host(x).sin().to(device)",
        "    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]",
    ]
    step = ["loss = self(x).square().mean()", "loss.backward()", "opt.step()", "return loss"]
    doc = describe(layers, [adam("opt")], *step, forward=forward)
    doc["modules"] |= MODULES
    case = Case(doc, tmp_path)
    case.check_outputs()
    case.check_steps(steps=2)


# Each gives the gradient for `moved`, which in PyTorch is `source` itself unless it is `elsewhere`.
MOVES = {
    "beside_a_host_scalar": [
        "source = self.net(x) * torch.tensor(2.0, device='cpu')",
        "moved = source.to(device)",
    ],
    "free_but_for_a_host_scalar": [
        "source = x[:, :3].clone().requires_grad_() * torch.tensor(2.0, device='cpu')",
        "moved = source.to(device)",
    ],
    "made_a_leaf_afterwards": [
        "source = x[:, 1:4] * 2",
        "moved = source.to(device).requires_grad_()",
    ],
    "of_a_later_leaf": [
        "source = x.clone()[:, 2:]",
        "moved = source.to(device).to(x.device)",
        "source.requires_grad_()",
    ],
    "elsewhere": [
        "source = x.clone()",
        "moved = source.to(device, copy=False).requires_grad_()",
        "source = self.host(source).to(device).sum()",
    ],
}


def test_a_move_that_moves_nothing_is_its_source(tmp_path):
    step = ["figures = {}"]
    for name, body in MOVES.items():
        step += [
            *body,
            "u = (moved.sin() * source.exp() * self.net[0].bias[0]).sum()",
            f"figures['{name}'] = torch.autograd.grad(u, moved)[0].square().mean()",
        ]
    step += [
        "source = x.clone().requires_grad_()",
        "moved = source.to(device)",
        "assert moved.is_leaf",
        "moved.grad = torch.ones_like(x)",
        "loss = (self.net(moved) * source[:, :3]).sum()",
        "loss.backward()",
        "return dict(figures, loss=loss, kept=(moved.grad * source.grad).sum())",
    ]
    layers = NET | {"host": mlp(5, 3, device="cpu")}
    case = Case(describe(layers, None, *step), tmp_path)
    # The reference has one device.
    step = [line.replace("copy=False", f"copy={DEVICE != 'cpu'}") for line in step]
    case.doc = describe(layers, None, *step)
    case.check_steps(steps=1)


def test_a_move_from_several_devices_is_refused(tmp_path):
    step = [
        "moved = x.requires_grad_().to(device)",
        "u = self.net(x) * self.net(moved) * self.host(x).to(device)",
        "return torch.autograd.grad(u.sum(), moved)[0].sum()",
    ]
    path = write(describe(NET | {"host": mlp(5, 3, device="cpu")}, None, *step), tmp_path)
    refused(["error[unsupported]", "several devices"], MLOWER, "check", path, "--device", "cuda")


@pytest.mark.skipif(DEVICE != "cpu", reason="runs nothing, so once is enough")
@pytest.mark.parametrize(("create_graph", "is_flash"), [(False, True), (True, False)])
def test_attention_that_is_differentiated_twice_stays_plain(create_graph, is_flash, tmp_path):
    step = [
        "q = self(x).view(1, 1, 8, 16)",
        "out = F.scaled_dot_product_attention(q, q, q).square().sum()",
        f"slope, = torch.autograd.grad(out, q, create_graph={create_graph})",
        "loss = out + slope.square().sum()",
        "loss.backward()",
        "opt.step()",
        "return loss",
    ]
    path = write(describe({"net": mlp(5, 16)}, [adam("opt")], *step), tmp_path)
    flags = ["--device", "cuda", "--precision", "tf32", "--after", "simplify"]
    assert ("attention_key_grad" in run(MLOWER, "dump", path, *flags).stdout) == is_flash


def determinant(x):
    return (x[..., 0, :] * torch.linalg.cross(x[..., 1, :], x[..., 2, :])).sum(-1)


def standardized(x):
    return (x - x.mean(-1, True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()


# PyTorch's own derivatives of these are wrong or NaN. The first five matrices are singular.
FORMULAS = {
    "x.det()": determinant,
    "x[:, :1, :1].det()": lambda x: x[:, 0, 0],
    "x[:, :2, :2].det()": lambda x: x[:, 0, 0] * x[:, 1, 1] - x[:, 0, 1] * x[:, 1, 0],
    "F.layer_norm(x[5], [3], None, x[5, 0])": lambda x: standardized(x[5]) + x[5, 0],
    "F.instance_norm(x[5:], bias=x[5, 0])": lambda x: standardized(x[5:]) + x[5, 0, :, None],
    "((x - x.detach()) + 1e-30).sinc()": lambda x: 1 - (torch.pi * (x - x.detach())) ** 2 / 6,
}
MATRICES = [
    [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
    [[0.1, 0.2, 0.3], [0.2, 0.4, 0.6], [1, 0, 1]],
    [[1, 2, 3], [2, 4, 6], [3, 6, 9]],
    [[0, 0, 2], [0, 3, 1], [0, 0, 0]],
    [[0, 0, 0], [0, 0, 0], [0, 0, 0]],
    [[2, -1, 0.5], [1, 3, -1], [0, 1, 4]],
]


@pytest.mark.large
def test_second_derivatives_beside_their_formulas(tmp_path):
    forward = ["x = x.requires_grad_()", "results = []"]
    for case in FORMULAS:
        forward += [
            f"y = {case}",
            "first, = torch.autograd.grad((y + 1).square().sum(), x, create_graph=True)",
            "results += torch.autograd.grad(first, x, torch.arange(54).view(6, 3, 3).cos())",
        ]
    doc = description({"x": {"shape": [6, 3, 3]}}, [*forward, "return torch.stack(results)"])
    x = torch.tensor(MATRICES)
    files = ["--data", saved({"x": x}, tmp_path), "--out", tmp_path / "out"]
    run(build(doc, tmp_path), "infer", *files)
    x = x.double().requires_grad_()
    for got, formula in zip(loaded(tmp_path / "out")["output"], FORMULAS.values(), strict=True):
        (first,) = torch.autograd.grad((formula(x) + 1).square().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first, x, torch.arange(54).view(6, 3, 3).cos())
        torch.testing.assert_close(got, second.float(), rtol=1e-4, atol=1e-4)
