"""The files around a build: those it may replace, its depfile, and what is no description."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from binaries import refused, saved
from support import MLOWER, ROOT, TESTS, attempt, run

LINE = TESTS / "embedding" / "line.json"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("emit", "names"), [("exe", ["line"]), ("lib", ["libline.a", "line.h"])])
def test_a_build_replaces_only_what_a_build_wrote(emit, names):
    command, mode = [MLOWER, "build", LINE, "--emit", emit], 0o700 if emit == "exe" else 0o600
    run(*command)
    for name in names:
        Path(name).chmod(0o600)
    run(*command)
    for name in reversed(names):
        assert Path(name).stat().st_mode & 0o777 == mode
        shutil.copyfile(shutil.which("true"), name)
        refused([f"`{name}`", "did not write"], *command)
        assert Path(name).read_bytes() == Path(shutil.which("true")).read_bytes()


@pytest.mark.parametrize("name", ["./libline.a", "line.h"])
def test_a_depfile_replaces_no_other_output(name):
    refused(["--depfile", name], MLOWER, "build", LINE, "--emit", "lib", "--depfile", name)
    assert os.listdir() == []


def test_make_reads_a_depfile_with_any_name():
    folders = [Path(name) for name in ("lr=0.1", "a $b #c: d'", "50% [x]*?", r"a\ b\[c]")]
    state = {"fc.weight": torch.ones(1, 2), "fc.bias": torch.ones(1)}
    for folder in folders:
        folder.mkdir()
    files = [saved(state, folder) for folder in folders]
    source = Path(shutil.copy(LINE, "a $b #c: d.json"))
    run(MLOWER, "build", source, "-o", "m", "--depfile", "m.d", *(f"--embed={f}" for f in files))
    assert str(MLOWER) in Path("m.d").read_text().replace("\\", "")
    Path("Makefile").write_text("m:\n\t@echo rebuilt\ninclude m.d\n")
    assert run("make", "-s").stdout == ""
    for file in (source, *files):
        os.utime(file, (time.time() + 10,) * 2)
        assert run("make", "-s").stdout == "rebuilt\n", file
        file.rename("gone")
        assert run("make", "-s").stdout == "rebuilt\n", file
        os.utime(Path("gone").rename(file), (0, 0))


@pytest.mark.parametrize("name", [";>ran;.json", "a|b.json", "a\x1b\nb.json"])
def test_a_name_that_make_cannot_read(name):
    shutil.copy(LINE, name)
    said = refused(["depfile"], MLOWER, "build", name, "-o", "m", "--depfile", "m.d").stderr
    assert os.listdir() == [name] and "\x1b" not in said and said.count("\n") == 2


FOREIGN = {
    "an ONNX model": lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x032.0"),
    "a safetensors file": lambda path: saved({"w": torch.ones(1)}, path.parent).rename(path),
    "a PyTorch archive": lambda path: torch.save({"w": torch.ones(1)}, path),
    "Python source": lambda path: path.write_text('"""A model."""\nimport torch.nn as nn\n'),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_file_that_is_no_description(kind, tmp_path):
    FOREIGN[kind](tmp_path / "model")
    refused([f"this is {kind}, not a description", "mlower.export"], MLOWER, "check", "model")


def test_checking_a_script_points_to_the_device_check():
    refused(["python -m mlower check"], MLOWER, "check", ROOT / "examples/mistakes/train.py")


def test_a_description_may_mention_python():
    Path("m.json").write_text("// from torch\n" + LINE.read_text().replace("hand", "nn.Module"))
    assert attempt(MLOWER, "check", "m.json").returncode == 0


def test_a_description_in_a_markdown_fence():
    Path("m.json").write_text(f"```json\n{LINE.read_text()}```\n")
    refused(["Markdown", "remove the lines"], MLOWER, "check", "m.json")
