"""Gradients and updates under run-time conditions, against PyTorch."""

import mlower
import pytest
import torch
from binaries import assert_equal, loaded, refused, saved
from reference import Reference
from support import DEVICE, MLOWER, Case, build, run, write
from written_steps import FIT, NET, adam, describe, mlp, routed

pytestmark = pytest.mark.numeric

STEP_ALL = ["for each in (opt, opt0, opt1, opt2, opt3, opt4):", "    each.step()"]


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    case = Case(routed(), tmp_path_factory.mktemp("experts"), batches=12)
    taken = case.data["x"][::8] > 0.4
    for batches in (taken, taken.view(6, 2, 5).any(1)):
        assert (batches.any(0) & ~batches.all(0)).sum() >= 4, "the data must take both ways"
    return case


def accumulated(reference, batches, count):
    for i, batch in enumerate(batches):
        (reference.loss(batch) / count).backward()
        if i % count == count - 1:
            reference.update()
    return reference.state()


def test_each_optimizer_leaves_an_unused_parameter_alone(experts):
    experts.check_steps(12)


def test_one_batch_of_a_step_is_enough_for_a_gradient(experts, tmp_path):
    def job(reference):
        return accumulated(reference, [reference.batch(experts.data, i) for i in range(12)], 2)

    flags = ["--accumulate", 2, "--steps", 6, "--save", tmp_path / "out"]
    run(experts.binary, "train", *experts.files, *flags)
    assert_equal(loaded(tmp_path / "out"), experts.references(experts.doc, job)[1], atol=2e-5)


def test_a_checkpoint_keeps_each_count(experts, tmp_path):
    train = [experts.binary, "train", *experts.files]
    run(*train, "--steps", 5, "--checkpoint", tmp_path / "c")
    counts = [loaded(tmp_path / "c")[f"experts.{i}.bias.step"].item() for i in range(5)]
    assert counts == (experts.data["x"][:40:8] > 0.4).sum(0).tolist()
    run(*train, "--steps", 12, "--resume", tmp_path / "c", "--save", tmp_path / "resumed")
    run(*train, "--steps", 12, "--save", tmp_path / "whole")
    assert_equal(loaded(tmp_path / "resumed"), loaded(tmp_path / "whole"))


HALVED = {
    "inputs": ["x"],
    "forward": ["return x.sin()"],
    "backward": {"inputs": ["slope"], "body": ["return slope * x / 2"]},
}

# fmt: off
STEPS = {
    "clipping_and_tests_for_none": routed(
        FIT, "loss.backward()",
        "size = nn.utils.clip_grad_norm_(self.parameters(), 0.4)",
        "least = nn.utils.clip_grad_norm_(self.parameters(), 9, norm_type=-math.inf)",
        "nn.utils.clip_grad_value_(self.experts.parameters(), 0.03)",
        "missing, total = 0, loss * 0",
        "for p in self.experts.parameters():",
        "    slope = p.grad",
        "    missing += slope is None",
        "    if slope is not None:",
        "        total = total + slope.abs().sum()",
        "if self.experts[1].bias.grad is None:",
        "    self.experts[1].bias.grad = torch.ones(3)",
        *STEP_ALL,
        "return {'loss': loss, 'size': size, 'least': least, 'missing': missing, 'total': total}"),
    "gradients_add_up_and_are_cleared": routed(
        FIT, "loss.backward()",
        "if step % 2 == 1:",
        "    self(x.flip(0)).square().mean().backward()",
        "    opt0.step()",
        "if step % 3 == 0:",
        "    opt1.zero_grad()",
        "    opt0.zero_grad(set_to_none=False)",
        "elif step % 3 == 1:",
        "    self.experts[2].bias.grad = y[0].clone()",
        "    self.net[0].weight.grad = None",
        "self(-x).sin().mean().backward()",
        *STEP_ALL, "return loss"),
    "skipped_and_repeated_steps": describe(
        NET | {"critic": mlp(3, 7, 1)}, [adam("g", "net.*"), adam("d", "critic.*")],
        "for turn in range(2):",
        "    d.zero_grad()",
        "    loss = self.critic(y + turn).square().mean()",
        "    if y[0, turn] > 0:",
        "        loss.backward()",
        "    d.step()",
        "if step % 3 != 2:",
        "    return loss",
        "self.critic(self.net(x)).abs().mean().backward()", "g.step()", "return loss + 1"),
    "gradients_as_values": routed(
        FIT, "x = x.clone().requires_grad_()", "unused = 0",
        "if step % 2 == 0:",
        "    slope, = torch.autograd.grad(self(x).square().sum(), x, create_graph=True)",
        "    loss = slope.square().mean()",
        "weights = [expert.weight for expert in self.experts]",
        "for g in torch.autograd.grad(self(-x).mean(), weights, allow_unused=True, create_graph=True):",
        "    unused += g is None",
        "    loss = loss + (g.square().sum() if g is not None else 0)",
        "zeros = torch.autograd.grad(self(x * 2).sum(), weights, materialize_grads=True)",
        "loss.backward()", *STEP_ALL,
        "return {'loss': loss, 'unused': unused, 'sum': torch.stack(zeros).sum()}"),
    "a_leaf_in_a_branch_and_two_optimizers": describe(
        NET, [adam("opt", weight_decay=0.1), adam("extra", "net.0.*")],
        FIT,
        "if step % 2 == 0:",
        "    z = x.clone().requires_grad_()",
        "    self(z).sum().backward()",
        "    loss = F.mse_loss(self(x + z.grad), y)",
        "    opt.zero_grad()",
        "loss.backward()",
        "if y[0, 0] > 0:",
        "    extra.step()",
        "opt.step()", "return loss"),
    "a_module_with_its_own_gradient": describe(
        NET | {"late": mlp(3, 3), "wave": {"type": "Halved"}}, [adam("opt", weight_decay=0.1)],
        FIT, "loss.backward()", "opt.step()", "return loss",
        forward=["h = self.net(x)", "return self.wave(self.late(h)) if x[0, 0] > 0 else h"]),
}
# fmt: on
STEPS["a_module_with_its_own_gradient"]["modules"]["Halved"] = HALVED


@pytest.mark.parametrize("name", STEPS)
def test_written_step(name, tmp_path):
    Case(STEPS[name], tmp_path, batches=7).check_steps(7)


def with_varying_rows(doc):
    for port in (doc["inputs"]["x"], doc["targets"]["y"]):
        port["shape"][0] = "rows"
    return doc | {"consts": {"rows": 8}, "sizes": {"rows": {"min": 1, "max": 8}}}


@pytest.mark.parametrize("count", [1, 2])
def test_variants_update_different_parameters(count, tmp_path):
    """Which layer runs must be known while compiling. The short last batch takes the other."""
    forward = ["return (self.net if len(x) > 4 else self.few)(x)"]
    doc = describe(NET | {"few": mlp(5, 3)}, [adam("opt", weight_decay=0.1)], forward=forward)
    del doc["train_step"]
    doc = with_varying_rows(doc | {"loss": "F.mse_loss(output, y)"})
    reference = Reference(doc)
    data = {name: rows[:27] for name, rows in reference.sample(4).items()}
    files = ["--weights", saved(reference.state(), tmp_path, "start")]
    files += ["--data", saved(data, tmp_path), "--save", tmp_path / "out"]
    run(build(doc, tmp_path), "train", *files, "--accumulate", count, "--steps", 8 // count)
    batches = [{k: v[start : start + 8] for k, v in data.items()} for start in [0, 8, 16, 24] * 2]
    assert_equal(loaded(tmp_path / "out"), accumulated(reference, batches, count), atol=2e-5)


@pytest.mark.parametrize(
    ("check", "words"),
    [
        ("assert x[0, 0] < 9, 'too large'", "too large"),
        ("loss = loss + (x[x[:, 0] < 9] + y[y[:, 0] < 9, :1]).mean()", "do not fit"),
        ("torch.autograd.grad(loss * 2 if x[0, 0] < 9 else self.net[0].bias.sum(), last)", "do not use"),
    ],
)  # fmt: skip
def test_a_step_that_fails_late_loses_nothing(check, words, tmp_path):
    step = [FIT, "loss.backward(retain_graph=True)", "last = self.net[2].bias"]
    step += ["if step > 0:", "    opt.step()", "    self.seen[0] += 1", check, "return loss"]
    case = Case(describe(NET, [adam("opt")], *step, buffers={"seen": "torch.zeros(2)"}), tmp_path, batches=3)  # fmt: skip
    case.data["x"][16, 0] = 10
    train = [case.binary, "train", "--weights", case.weights_file, "--data", saved(case.data, tmp_path)]  # fmt: skip
    run(*train, "--steps", 2, "--checkpoint", tmp_path / "good")
    refused([words, "step 3"], *train, "--steps", 3, "--save", tmp_path / "rescued")
    assert_equal(loaded(tmp_path / "rescued.checkpoint"), loaded(tmp_path / "good"))


@pytest.mark.skipif(DEVICE != "cpu", reason="loads a library into this process")
@pytest.mark.handle
def test_a_handle_goes_on_after_sizes_that_do_not_fit(tmp_path):
    step = [FIT, "loss.backward()", "if step != 1:", "    opt.step()", "self.seen[0] += 1"]
    step += ["return loss + (x[x[:, 0] < 9, :3] + y[y[:, 0] < 9]).mean()"]
    doc = describe(NET, [adam("opt")], *step, buffers={"seen": "torch.zeros(2)"})
    batch, path = Reference(doc).sample(1), write(doc, tmp_path)
    spoiled, states = batch | {"x": batch["x"].index_fill(0, torch.tensor(3), 10)}, []
    for fails in (False, True):
        net = mlower.load(path)
        for _ in range(3):
            if fails:
                with pytest.raises(mlower.Error, match="do not fit"):
                    net.train_step(**spoiled)
            net.train_step(**batch)
        states.append(net.state_dict())
    assert_equal(*states)


@pytest.mark.parametrize(
    "use", ["g.norm()", "g * 2", "torch.sum(g)", "torch.is_tensor(g)", "self.net[2].bias.grad = g"]
)
def test_a_gradient_that_may_be_none_is_tested_first(use, tmp_path):
    doc = routed(FIT, "loss.backward()", "g = self.experts[0].bias.grad", use, "return loss")
    words = ["error[data-dependent]", "is not None"]
    refused(words, MLOWER, "check", write(doc, tmp_path))


@pytest.mark.parametrize(
    "setting",
    [
        {"lr": "rows"},
        {"lr": "0.1 * rows / (1 + step)"},
        {"lr": "0.1 if rows > 4 else 0.2"},
        {"lr": "rate"},
        {"weight_decay": "rate"},
        {"betas": ["1 - 1 / rows", 0.9]},
    ],
    ids=str,
)
def test_a_setting_cannot_follow_a_size(setting, tmp_path):
    doc = with_varying_rows(describe(NET, [adam("opt", **setting)], FIT, "return loss"))
    doc["consts"]["rate"] = "math.sqrt(rows) / 100"
    refused(["error[unsupported]", "a size that varies"], MLOWER, "check", write(doc, tmp_path))
