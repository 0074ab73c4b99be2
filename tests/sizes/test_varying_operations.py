"""Operations at sizes that vary or come from data, against PyTorch.

A line of operations.txt has ` ;; ` between its statements, and a tuple last. `a` and `b` are
[rows, length] and have gradients; `ids` (0 to 5) and `mask` are data of that shape, and `img` is
[1, 2, rows, length]. Several lines share one build, which runs at each of POINTS.
"""

import pytest
import torch
from reference import Reference
from safetensors.torch import save_file
from support import MLOWER, PROBE_RATE, TESTS, Case, attempt, write

LINES = (TESTS / "sizes" / "operations.txt").read_text().splitlines()
LINES_IN_A_BUILD = 5
# Rows, length, and how many of the mask's elements are true.
POINTS = [(4, 6, 0.5), (1, 3, 0), (7, 9, 1), (2, 8, 0.2)]
RECURRENT = {"input_size": 2, "hidden_size": 3, "bidirectional": True}
START = [
    "ids, mask = numbers[0], masks[0]",
    "a, b = self.p[:rows, :length] * 1, self.q[:rows, :length]",
    "img = torch.stack([a, b])[None]",
]


def describe(lines):
    forward = [*START, "results = []"]
    for line in lines:
        *statements, result = line.split(" ;; ")
        forward += [*statements, f"results += {result}"]
    module = {
        "layers": {kind.lower(): {"type": kind, **RECURRENT} for kind in ("LSTM", "GRU")},
        "parameters": {"p": "torch.randn(7, 9)", "q": "torch.randn(7, 9)"},
        "inputs": ["numbers", "masks"],
        "forward": [*forward, "return results"],
    }
    shape = [1, "rows", "length"]
    return {
        "mlower": 1,
        "consts": {"rows": 4, "length": 6},
        "sizes": {"rows": {"min": 1, "max": 7}, "length": {"min": 3, "max": 9}},
        "modules": {"Case": module},
        "model": {"type": "Case"},
        "inputs": {
            "numbers": {"shape": shape, "dtype": "int64", "range": [0, 6]},
            "masks": {"shape": shape, "dtype": "bool"},
        },
    }


def with_loss(doc):
    """Names the outputs, and weighs each of their finite elements."""
    reference = Reference(doc)
    outputs = [f"y{i}" for i in range(len(reference.model(**reference.sample(1))))]
    loss = [
        f"flat = [y.flatten() for y in [{', '.join(outputs)}] if y.is_floating_point()]",
        "terms = [y.masked_fill(y.isinf(), 0) * torch.arange(len(y)).cos() for y in flat]",
        "return sum(term.sum() for term in terms)",
    ]
    return doc | {
        "outputs": outputs,
        "loss": loss,
        "optimizers": [{"type": "SGD", "lr": PROBE_RATE}],
    }


def move_to(case, rows, length, share):
    case.doc = case.doc | {"consts": {"rows": rows, "length": length}}
    case.data = Reference(case.doc).sample(1)
    case.data["masks"] = torch.rand(1, rows, length) < share
    save_file(case.data, case.data_file)


@pytest.mark.numeric
@pytest.mark.parametrize("first", range(0, len(LINES), LINES_IN_A_BUILD))
def test_operations(first, tmp_path, monkeypatch):
    monkeypatch.setenv("MLOWER_POISON", "1")
    case = Case(with_loss(describe(LINES[first : first + LINES_IN_A_BUILD])), tmp_path, batches=1)
    for point in POINTS:
        move_to(case, *point)
        case.check_outputs()
        case.check_gradients()


STOPS = {
    "a[mask].max()": "`max` needs 0 <",
    "a[mask].topk(2).values": "finds no k = 2",
    "a[mask] + b[0]": "the sizes do not fit",
    "ids[0].bincount(minlength=1)": "not below `minlength`",
    "torch._check(rows > 1, 'one row') ;; a": "one row",
}


@pytest.mark.parametrize("line", STOPS, ids=range(len(STOPS)))
def test_what_does_not_fit_stops_the_run(line, tmp_path):
    case = Case(describe([f"{line},"]), tmp_path, batches=1)
    move_to(case, 1, 3, 0)
    done = attempt(case.binary, "infer", *case.files, "--out", tmp_path / "out")
    assert done.returncode == 1 and STOPS[line] in done.stderr and "model.json:" in done.stderr


REFUSED = {
    "a.unbind()": "a fixed number of items",
    "a[mask].split(2)": "the number of pieces",
    "tuple(row for row in a)": "can only be stacked",
    "a.repeat_interleave(ids[:, 0], 0),": "has no bound",
    "torch.zeros(int(ids.clamp(max=3).sum() * 2**62)),": "has no bound",
    "p = [a] ;; chosen = p if mask.any() else [b] ;; p[0] = b ;; chosen": "chose between this list",
    "p = {0: a} ;; q = p if mask.any() else {0: b} ;; p[0] = b ;; q[0],": "this dictionary and",
    "it = iter([a, b]) ;; y = next(it) if mask.any() else a ;; y + next(it),": "this iterator",
    "it = iter([a, b]) ;; sum(it) if mask.any() else -sum(it),": "this iterator",
    "a * ('cuda' in str(a.device)),": "cannot name a device",
    "y = b.flatten() ;; y.detach().zero_() ;; b,": "may be an alias",
    "y = a * b if mask.any() else (a.T + 1).contiguous().T ;; y.flatten().zero_() ;; y + 1,": "alias",
}


@pytest.mark.parametrize("line", REFUSED, ids=range(len(REFUSED)))
def test_what_must_be_fixed_is_refused(line, tmp_path):
    done = attempt(MLOWER, "check", write(describe([line]), tmp_path))
    assert done.returncode == 1 and REFUSED[line] in done.stderr
