"""What the keys of a description mean: layers, ties, initial values, state, sizes and schedules."""

import json
import math

import pytest
import torch
from binaries import assert_equal, description, loaded, refused, saved
from reference import Reference
from support import MLOWER, Case, build, run, write

pytestmark = pytest.mark.numeric


def linear(**keys):
    return {"type": "Linear", "in_features": "width", "out_features": "width", **keys}


TREE = {
    "mlower": 1,
    "consts": {"width": "2 * half", "half": 2, "gated": True},
    "modules": {
        "Level": {
            "args": {"depth": None, "act": "'tanh'", "width": "width", "steps": [1, "half"]},
            "layers": {
                "fc": linear(bias="gated"),
                "below": {"type": "Level", "depth": "depth - 1", "repeat": "min(depth, 1)"},
            },
            "parameters": {"gain": "torch.full([width], depth + 1.0)"},
            "init": {"fc.bias": "torch.ones(shape)"},
            "inputs": ["x", "*rest", "shift=half"],
            "forward": [
                "x = getattr(torch, self.act)(self.fc(x)) * self.gain + shift + sum(steps)",
                "for level in self.below:",
                "    x = level(x, x, x, shift=len(rest))",
                "return x",
            ],
        },
        "Root": {
            "args": {"ramp": "torch.arange(width) / 2"},
            "layers": {
                "top": {"type": "Level", "depth": 2, "act": "'sin'", "comment": "recursive"},
                "list": [linear(), linear(repeat=2, requires_grad="index == 1"), [linear()]],
                "wide": {"type": "Sequential", "dtype": "float64", "layers": [
                    linear(), {"type": "BatchNorm1d", "num_features": "width"}, {"type": "Tanh"}]},
                "frozen": {"type": "Sequential", "training": False, "requires_grad": False, "layers": [
                    {"type": "BatchNorm1d", "num_features": "width"}, {"type": "Dropout"},
                    linear(requires_grad=True)]},
            },
            "buffers": {"calls": "torch.tensor(0)", "mean": "torch.zeros(width)"},
            "state": {"last": "torch.ones(3, width)"},
            "tie": {"list.0.weight": "top.fc.weight", "shared": "top.gain"},
            "init": {"*.bias": "torch.full(shape, 2)", "list.?.bias": "torch.arange(shape[0])", "top.fc.bias": "torch.tensor(5)"},
            "inputs": ["x", "scale"],
            "forward": [
                "x = self.top(x * scale + ramp + self.last) * self.shared",
                "for layer in [*self.list[:-1], self.list[-1][0]]:",
                "    x = layer(x).tanh()",
                "x = self.frozen(self.wide[1:](self.wide[0](x.double())).to(x.dtype))",
                "self.penalty = x.square().mean()",
                "self.last = x.detach()",
                "if self.training:",
                "    self.calls += 1",
                "    self.mean.lerp_(x.detach().mean(0), 0.5)",
                "return x, self.calls + 1",
            ],
        },
    },
    "model": {"type": "Root"},
    "inputs": {"scale": {"shape": [3, 1]}, "x": {"shape": [3, "width"]}},
    "outputs": ["y", "count"],
    "targets": {"goal": {"shape": [3, "width"]}},
    "loss": ["error = (y - goal).abs()", "return error.mean() + self.penalty"],
    "metrics": {"worst": "error.max()", "width": "width"},
    "optimizers": [{"type": "SGD", "lr": 0.1}],
}  # fmt: skip

SCHEDULES = [
    "0.5 ** (step // 3) + step % 4 + -step % 3 + (step - 4) // 3 / 8 + 2 ** -step",
    "step / 4 if step < 4 else 0.5 * (1 + math.cos(math.pi * (step - 4) / (total_steps - 4)))",
    "min((step + 1) ** -0.5, (step + 1) * 3 ** -1.5, 0.5) + max(0, 1 - step / 5) + abs(3 - step)",
    "0.1 ** sum(epoch >= e for e in (1, 3)) + (step in (2, 5)) + (step not in [1]) + (2 < step <= 5)",
    "(step and 2) + (epoch or 3) + (not step) + bool(epoch) + (1 if step > 2 and epoch < 3 else 2)",
    "[1, 0.5, 0.25][epoch] if epoch < 3 else (4, 5)[-(step % 2)]",
    "int(step / 3) + round(step / 2) + math.floor(step / 4) + math.ceil(step / 4) + float(epoch)",
    "math.exp(-step) + math.sqrt(step) + math.log(step + 1, 3) + math.log2(step + 1) + math.atan(step)",
]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return Case(TREE, tmp_path_factory.mktemp("tree"))


def initial_values(binary, data, folder, *flags):
    run(binary, "train", "--data", data, "--steps", 0, "--save", folder / "first", *flags)
    return loaded(folder / "first")


def test_a_tree_of_modules_matches_pytorch(tree):
    tree.check_outputs()
    tree.check_training(steps=3)


def test_the_longest_and_outermost_pattern_gives_the_initial_value(tree, tmp_path):
    got = initial_values(tree.binary, tree.data_file, tmp_path)
    fixed = [name for name in got if not name.endswith("weight")]
    assert_equal({k: got[k] for k in fixed}, {k: tree.start[k] for k in fixed}, check_dtype=False)
    assert got["wide.0.weight"].dtype == torch.float64
    assert_equal(got["list.0.weight"], got["top.fc.weight"])
    assert not torch.equal(got["list.1.weight"], got["list.2.weight"])


def test_metrics_see_the_variables_of_the_loss(tree, tmp_path):
    reference = Reference(TREE)
    reference.model.load_state_dict(tree.start)
    reference.model.eval()
    batch = reference.batch(tree.data, 0)
    worst = (reference.forward(batch)["y"] - batch["goal"]).abs().max().item()
    files = ["--weights", tree.weights_file, "--data", saved(batch, tmp_path)]
    report = json.loads(run(tree.binary, "eval", *files, "--json").stdout)
    assert (report["worst"], report["width"]) == (pytest.approx(worst, rel=1e-4), 4)


def test_an_initial_value_depends_on_its_name_alone(tmp_path):
    data, values = saved({"x": torch.ones(1)}, tmp_path), []
    for others in ({}, {"a": "torch.randn(9)"}):
        module = {"parameters": {**others, "w": "torch.randn(9)"}}
        forward = ["return sum(self.parameters()) * x"]
        doc = description({"x": {"shape": [1]}}, forward, module, loss="output.sum()")
        binary = build(doc | {"optimizers": [{"type": "SGD"}]}, tmp_path)
        values.append(initial_values(binary, data, tmp_path))
    assert_equal(values[0]["w"], values[1]["w"])
    assert not torch.equal(values[1]["a"], values[1]["w"])


def test_an_empty_parameter_needs_a_file(tmp_path):
    module = {"parameters": {"w": "torch.empty(2).double()"}}
    doc = description({"x": {"shape": [2]}}, ["return self.w * x"], module, loss="output.sum()")
    binary = build(doc | {"optimizers": [{"type": "SGD"}]}, tmp_path)
    refused(["`w`"], binary, "train", "--data", saved({"x": torch.ones(2)}, tmp_path))


def test_each_size_has_its_own_state_and_consts(tmp_path):
    module = {"state": {"total": "torch.full([rows], start)"}}
    doc = description({"x": {"shape": ["rows"]}}, ["self.total += x", "return self.total"], module)
    doc |= {"consts": {"rows": 4, "start": "10.0 * rows"}, "sizes": {"rows": [1, 3]}}
    binary = build(doc, tmp_path, flags=["--set", "rows=6 // 2"])
    for rows, expected in {8: [30, 31, 32, 33, 35, 37, 39, 42], 1: [10]}.items():
        data = saved({"x": torch.arange(float(rows))}, tmp_path)
        run(binary, "infer", "--data", data, "--out", tmp_path / "out")
        assert loaded(tmp_path / "out")["output"].tolist() == expected


def test_a_group_for_each_of_many_layers_under_the_longest_key(tmp_path):
    def check(name, count):
        layer = {"type": "Linear", "in_features": 1, "out_features": 1, "repeat": count}
        forward = [f"return self.{name}[0](x)"]
        doc = description({"x": {"shape": [1]}}, forward, {"layers": {name: layer}})
        groups = [{"params": [f"{name}.{i}.*"]} for i in range(count)]
        doc["optimizers"] = [{"type": "SGD", "groups": groups}]
        return [MLOWER, "check", write(doc, tmp_path)]

    run(*check("blocks", 4000))
    run(*check("a" * 1000, 1))
    refused(["error[limit]"], *check("a" * 1001, 1))


def test_every_combination_of_sizes_is_traced(tmp_path):
    doc = description({"x": {"shape": ["a", "b"]}}, ["return x"], consts={"a": 2, "b": 5})
    path = write(doc | {"sizes": {"b": [6], "a": [3, 2]}}, tmp_path)
    dump = run(MLOWER, "dump", path, "--after", "frontend").stdout
    shapes = [line.split()[3] for line in dump.splitlines() if line.startswith('  in "x"')]
    assert shapes == ["f32[2,5]", "f32[3,5]", "f32[2,6]", "f32[3,6]"]


def test_schedules_follow_python(tmp_path):
    """Step s moves each parameter by its rate times 3 ** s, so that no two mistakes cancel."""
    steps, names = 8, [f"p{i}" for i in range(len(SCHEDULES))]
    module = {
        "parameters": dict.fromkeys(names, "torch.zeros((), dtype=torch.float64)"),
        "state": {"factor": "torch.ones(())"},
    }
    forward = ["factor = self.factor", "self.factor = factor * 3"]
    forward += ["return -sum(self.parameters()) * factor * x"]
    groups = [{"params": [name], "lr": lr} for name, lr in zip(names, SCHEDULES, strict=True)]
    doc = description({"x": {"shape": [1]}}, forward, module, loss="output")
    binary = build(doc | {"optimizers": [{"type": "SGD", "groups": groups}]}, tmp_path)
    data = saved({"x": torch.ones(2)}, tmp_path)
    run(binary, "train", "--data", data, "--steps", steps, "--save", tmp_path / "w")
    counters = [{"step": s, "epoch": s // 2, "total_steps": steps} for s in range(steps)]
    expected = [
        sum(eval(lr, {"math": math, **now}) * 3 ** now["step"] for now in counters)
        for lr in SCHEDULES
    ]
    trained = loaded(tmp_path / "w")
    assert [trained[name].item() for name in names] == pytest.approx(expected, rel=1e-12)
