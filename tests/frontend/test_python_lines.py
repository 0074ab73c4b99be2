"""A statement that ends in `# model.py:42` shows that place wherever it is named."""

import json

import torch
from binaries import description, refused, saved
from support import MLOWER, attempt, build, run

INPUTS = {"x": {"shape": [64, 64]}, "ids": {"shape": [64], "dtype": "int64"}}


def test_diagnostics(tmp_path):
    forward = [
        "a = x.rleu()  # first.py:1",
        "b = torch.cat([x.sinn(),",
        "               x])  # <cell 3>:20",
        "c = x.coss()  # a ratio of 3:1",
        "d = x.tann() if '# text.py:4' else x",
        "return x.expp()  # \x1b[2J\x9b.py:5",
    ]
    # On one line, so that only the columns tell the statements apart.
    (path := tmp_path / "model.json").write_text(json.dumps(description(INPUTS, forward)))
    found = json.loads(attempt(MLOWER, "check", path, "--diagnostics", "json").stdout)
    origins = [each.get("origin") for each in found]
    assert origins == ["first.py:1", "<cell 3>:20", None, None, r"\x1b[2J\u009b.py:5"]
    said = attempt(MLOWER, "check", path).stderr
    assert "`rleu` (from first.py:1)\n" in said and "\x1b" not in said


def test_no_name_or_statement_drives_the_terminal(tmp_path):
    odd = "\x1b[2J\x9b\x7f"
    doc = description({"x": {"shape": [2]}}, [f"return x.exp()  # {odd}"], outputs=[f"a{odd}"])
    text = json.dumps(doc | {"metrics": {f"m{odd}": "x.sum()"}}, ensure_ascii=False, indent=1)
    (path := tmp_path / f"m{odd}.json").write_text(text)
    run(MLOWER, "build", path, "-o", binary := tmp_path / "m")
    shown = [
        run(MLOWER, "explain", path).stdout,
        run(binary, "info").stdout,
        run(binary, "eval", "--data", saved({"x": torch.ones(2)}, tmp_path)).stdout,
        run(binary, "bench", "--profile", "--steps", 1).stdout,
    ]
    path.write_text(text.replace("exp", "expp"))
    for said in [*shown, attempt(MLOWER, "check", path).stderr]:
        assert not set(said) & set("\x1b\x9b\x7f"), said


def test_a_run_time_error_and_the_profile(tmp_path):
    forward = [f"h = x[ids] + {'0 * ' * 150}0  # lookup.py:7", "return h @ h  # product.py:8"]
    binary = build(description(INPUTS, forward), tmp_path)
    data = saved({"x": torch.ones(64, 64), "ids": torch.arange(64) + 1}, tmp_path)
    infer = [binary, "infer", "--data", data, "--out", tmp_path / "out"]
    refused(["index 64", "model.json:", "(from lookup.py:7)"], *infer)
    profile = run(binary, "bench", "--infer", "--profile", "--steps", 2).stdout
    assert profile.count("(from product.py:8)") >= 2
