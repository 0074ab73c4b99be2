"""`torch.autograd.grad` and a module's `backward` against PyTorch, in inference and in training."""

import pytest
from support import DEVICE, MLOWER, Case, run, write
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
