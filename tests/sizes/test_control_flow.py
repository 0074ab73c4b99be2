"""Conditions, early exits and loops that are decided at run time, against PyTorch.

A line of control_flow.txt is a forward, with ` ;; ` between its statements and its result last.
`a` and `b` are [length, 4] and have gradients; `k` holds five ints from 0 to 5, new in each batch.
"""

import re

import pytest
import torch
from safetensors.torch import save_file
from support import MLOWER, TESTS, Case, attempt, write

LINES = (TESTS / "sizes" / "control_flow.txt").read_text().splitlines()
BATCHES = 6


def describe(line):
    *statements, result = line.split(" ;; ")
    start = ["a = x + self.p[:length]", "b = self.q[:length]"]
    module = {
        "parameters": {"p": "torch.randn(7, 4)", "q": "torch.randn(7, 4)"},
        "buffers": {"seen": "torch.ones(())", "last": "torch.ones(())"},
        "inputs": ["x", "k"],
        "forward": [*start, *statements, f"return {result}"],
    }
    return {
        "mlower": 1,
        "consts": {"length": 5},
        "sizes": {"length": {"min": 1, "max": 7}},
        "modules": {"Case": module},
        "model": {"type": "Case"},
        "inputs": {
            "x": {"shape": ["length", 4]},
            "k": {"shape": [5], "dtype": "int64", "range": [0, 6]},
        },
        "loss": "(output.reshape(-1) * torch.arange(output.numel()).mul(0.7).cos()).sum()",
        "optimizers": [{"type": "SGD", "lr": 0.01}],
    }


@pytest.mark.parametrize("line", LINES, ids=range(1, len(LINES) + 1))
def test_control_flow(line, tmp_path):
    case = Case(describe(line), tmp_path, batches=BATCHES)
    case.check_outputs()
    case.check_steps(BATCHES)


def test_a_demand_that_fails_stops_the_run_at_its_line(tmp_path):
    line = (
        "if k[0] == 1: ;;     raise ValueError('one') ;; assert k[0].item() != 2, 'two'"
        " ;; if k[4] == 1: ;;     a = a[:, 4]"
        " ;; a[k[1].item()] + a[:, k[:4] > 2].sum(0)[:, None] * b[0, k[:4] < 6][: k[2], None]"
    )
    case = Case(describe(line), tmp_path)
    files = ["--weights", case.weights_file, "--data", tmp_path / "data", "--out", tmp_path / "out"]
    for k, words in {
        (1, 0, 1, 3, 0): "this `raise` is reached: one",
        (2, 0, 1, 3, 0): "an assertion fails: two",
        (0, 5, 2, 3, 0): "< length, and has 5 and 5",
        (3, 3, 2, 3, 0): "and has 3 and 2",
        (0, 0, 1, 3, 1): "index 4 is out of range",
    }.items():
        save_file({"x": torch.ones(5, 4), "k": torch.tensor(k)}, tmp_path / "data")
        done = attempt(case.binary, "infer", *files)
        assert done.returncode == 1 and words in done.stderr and "model.json:" in done.stderr


@pytest.mark.parametrize(
    ("line", "kinds"),
    [
        ("if k[0] > 2: ;;     a = a[:, 4] ;; a", ["warning"]),
        ("if length > 4: ;;     a = a[:, 4] ;; a", ["error"]),
        ("a[:, 4] if k[0] > 2 else a[:, 5]", ["warning", "error"]),
        (
            "for i in range(2): ;;     if i or k[0] > 2: ;;         a = a[:, 4] ;; a",
            ["warning", "error"],
        ),
    ],
)
def test_a_bad_index_is_an_error_where_a_run_must_meet_it(line, kinds, tmp_path):
    report = attempt(MLOWER, "check", write(describe(line), tmp_path)).stderr
    assert re.findall(r"(\w+)\[index-out-of-range\]", report) == kinds


def test_the_gradient_of_a_choice_is_refused_where_its_way_has_other_uses(tmp_path):
    line = "h = a if k[0] > 2 else b ;; torch.autograd.grad((h * a).sum(), h, create_graph=True)[0]"
    report = attempt(MLOWER, "check", write(describe(line), tmp_path)).stderr
    assert "error[unsupported]" in report and "a condition chose it" in report
