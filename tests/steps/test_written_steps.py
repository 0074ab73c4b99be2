"""Training steps that are written out, against PyTorch: every logged figure and every weight."""

import json

import pytest
from support import Case, attempt, run
from written_steps import FIT, NET, NORM, adam, describe, mlp

pytestmark = pytest.mark.numeric

PAIR = NET | {"critic": mlp(3, 7, 1, middle=(NORM, "LeakyReLU"))}
RIVALS = [adam("g", "net.*", lr="0.02 / (1 + step)"), adam("d", "critic.*", betas=[0.5, 0.9])]

# fmt: off
STEPS = {
    "gradients_add_up_until_cleared": describe(
        PAIR, RIVALS,
        "g_loss = self.critic(self.net(x)).square().mean()", "g_loss.backward()", "g.step()",
        "d_loss = self.critic(y).abs().mean()", "d_loss.backward()", "d.step()",
        "d.zero_grad(set_to_none=False)", "self.critic(y * 2).sin().mean().backward()", "d.step()",
        "self.zero_grad()", "self.critic.requires_grad_(False)",
        "last = self.critic(self.net(x)).mean()",
        "self.critic.requires_grad_(True)",
        "last.backward()", "g.step()",
        "assert self.critic[0].weight.grad is None",
        "return {'loss': g_loss + d_loss, 'last': last, 'turn': step % 2 == 0, 'rows': len(x)}"),
    "writes_into_parameters": describe(
        NET | {"teacher": mlp(5, 9, 3, requires_grad=False), "free": mlp(5, 3)},
        [adam("opt", "net.*")],
        "loss = F.mse_loss(self(x) + self.free(x), self.teacher(x.flip(1)) + y)", "loss.backward()",
        "with torch.no_grad():",
        "    size = torch.stack([p.grad.norm() for p in self.net.parameters()]).norm()",
        "    kept = {p: p.data.clone() for p in self.net.parameters()}",
        "    for p in kept:",
        "        p.add_(0.3 * p.grad / size)",
        "        p.grad = None",
        "F.mse_loss(self(x), y).backward()",
        "for p, old in kept.items():",
        "    p.data = old",
        "opt.step()",
        "keep = torch.clamp((1 + step) / (10 + step), max=0.3)",
        "for slow, fast in zip(self.teacher.parameters(), self.net.parameters()):",
        "    slow.data.mul_(keep).add_(fast.data * (1 - keep))",
        "with torch.no_grad():",
        "    self.momentum.lerp_(self.free[0].weight.grad, 0.5)",
        "    self.free[0].weight -= 0.1 * self.momentum",
        "    self.free[0].bias[1:] -= self.free[0].bias.grad[1:].sign() * 0.01",
        "return {'loss': loss, 'size': size}", buffers={"momentum": "torch.zeros(3, 5)"}),
    "two_optimizers_and_clipping": describe(
        NET, [adam("opt"), {"name": "slow", "type": "SGD", "lr": 0.5, "momentum": 0.5,
                            "dampening": 0.2}, adam("again", "net.2.*")],
        "for rows, wanted in zip(x.chunk(2), y.chunk(2)):",
        "    loss = F.mse_loss(self(rows), wanted)",
        "    (loss / 2).backward()",
        "    slow.step()",
        "before = torch.nn.utils.clip_grad_norm_(self.net[0].parameters(), 0.05)",
        "largest = nn.utils.clip_grad_norm_(self.net[2].weight, 0.05, math.inf)",
        "torch.nn.utils.clip_grad_value_(self.net[2].parameters(), 0.02)",
        "opt.step()", "again.step()",
        "return {'loss': loss, 'before': before, 'largest': largest}"),
    "learning_to_learn": describe(
        {"net": mlp(5, 7, 3, middle=(NORM, "Tanh"))}, [adam("opt")],
        "fast = dict(self.net.named_parameters())",
        "spare = {name: x.clone() for name, x in self.net.named_buffers()}",
        "for _ in range(2):",
        "    inner = torch.func.functional_call(self.net, (fast, spare), x[:4])",
        "    inner = F.mse_loss(inner, y[:4])",
        "    slopes = torch.autograd.grad(inner, list(fast.values()), create_graph=True)",
        "    fast = {name: p - 0.5 * s for (name, p), s in zip(fast.items(), slopes)}",
        "loss = F.mse_loss(torch.func.functional_call(self.net, fast, (x[4:],)), y[4:])",
        "loss.backward()", "opt.step()", "return {'loss': loss, 'mean': spare['1.running_mean'][0]}"),
    # A parameter with no gradient is not decayed, though one whose gradient is zero is.
    "a_slope_does_not_depend_on_the_last_bias": describe(
        NET, [adam("opt", type="AdamW", weight_decay=0.5)],
        "x.requires_grad = True",
        "slope, = torch.autograd.grad(self(x), x, y, create_graph=True)",
        "loss = slope.square().mean()", "loss.backward()",
        "assert self.net[2].bias.grad is None and self.net[0].bias.grad is not None",
        "opt.step()", "return {'loss': loss, 'input': x.grad.sum()}"),
}
# fmt: on


@pytest.mark.parametrize("name", STEPS)
def test_step(name, tmp_path):
    Case(STEPS[name], tmp_path, batches=3).check_steps()


@pytest.mark.large
def test_a_binary_resumes_exactly_and_does_not_accumulate(tmp_path):
    case = Case(STEPS["two_optimizers_and_clipping"], tmp_path, batches=3)
    train = [case.binary, "train", *case.files, "--shuffle"]
    run(*train, "--steps", 4, "--checkpoint", tmp_path / "c")
    run(*train, "--steps", 7, "--resume", tmp_path / "c", "--save", tmp_path / "resumed")
    run(*train, "--steps", 7, "--save", tmp_path / "whole")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()
    refused = attempt(*train, "--accumulate", 2)
    assert refused.returncode == 1 and "--accumulate needs the default step" in refused.stderr


def test_a_step_with_no_optimizers_has_a_loss_for_eval(tmp_path):
    step = [FIT, "loss.backward()", "self.net[0].bias.data -= self.net[0].bias.grad", "return loss"]
    case = Case(describe(NET, [], *step) | {"loss": "F.l1_loss(output, y)"}, tmp_path, batches=1)
    case.check_steps()
    report = json.loads(run(case.binary, "eval", *case.files, "--json").stdout)
    exact, _ = case.references(case.doc, lambda r: r.loss(r.batch(case.data, 0)).item())
    assert report["loss"] == pytest.approx(exact, rel=1e-5)
    info = json.loads(run(case.binary, "info", "--json").stdout)
    assert [p["name"] for p in info["parameters"] if p["trainable"]] == ["net.0.bias"]
