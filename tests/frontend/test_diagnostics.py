"""What the compiler refuses or warns of, where it points, and what it lets pass in silence."""

import json
import re

import pytest
from mistakes import FLAGGED, SILENT
from support import MLOWER, attempt, write


@pytest.mark.parametrize("name", FLAGGED)
def test_flagged(name, tmp_path):
    doc, diagnostic, anchor, words = FLAGGED[name]
    path = write(doc, tmp_path)
    done = attempt(MLOWER, "check", path, timeout=20)
    assert done.returncode == diagnostic.startswith("error"), done.stderr
    assert re.findall(r"\b(?:error|warning)\[[\w-]+\]", done.stderr) == [diagnostic], done.stderr
    lines = path.read_text().splitlines()
    cited = [lines[int(n) - 1] for n in re.findall(r"model\.json:(\d+):\d+", done.stderr)]
    assert any(anchor in line for line in cited), f"no position is on {anchor}\n{done.stderr}"
    assert [word for word in words if word not in done.stderr] == [], done.stderr


@pytest.mark.parametrize("name", SILENT)
def test_silent(name, tmp_path):
    done = attempt(MLOWER, "check", write(SILENT[name], tmp_path))
    assert (done.returncode, done.stderr) == (0, "")


def test_diagnostics_as_json(tmp_path):
    path = write(FLAGGED["misspelt_function"][0], tmp_path)
    (found,) = json.loads(attempt(MLOWER, "check", path, "--diagnostics", "json").stdout)
    assert (found["severity"], found["code"]) == ("error", "unknown-name")
    assert (
        path.read_text()
        .splitlines()[found["line"] - 1][found["column"] - 1 :]
        .startswith(("rleu", "F.rleu"))
    )


def test_rejected_build_keeps_the_old_output(tmp_path):
    (tmp_path / "out").write_text("old")
    path = write(FLAGGED["fused_beside_default"][0], tmp_path)
    assert attempt(MLOWER, "build", path, "-o", tmp_path / "out", "--device", "cpu").returncode == 1
    assert (tmp_path / "out").read_text() == "old"
