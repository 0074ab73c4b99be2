"""Whole training scripts: sound as they are, and with exactly one fault when a move is cut."""

import re

import pytest
from device_checks import check, edited, run_on_cpu
from support import TESTS

SCRIPTS = {path.stem: path.read_text() for path in sorted((TESTS / "python/training").glob("*.py"))}
MOVE = re.compile(r"(?<!`)\.(to\(device[^()]*\)|cuda\(\)|type\(Tensor\))")


@pytest.fixture(scope="module", autouse=True)
def import_once_for_all_forks():
    from transformers import BertForSequenceClassification, Trainer  # noqa: F401


def losses(run):
    return [float(value) for value in re.findall(r"^loss (\S+)", run.out, re.MULTILINE)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_sound_script_gives_the_losses_of_the_cpu(name, tmp_path):
    checked, plain = check(SCRIPTS[name], tmp_path), run_on_cpu(SCRIPTS[name], tmp_path)
    assert (checked.status, checked.codes) == (0, []), checked.err
    assert plain.status == 0 and len(losses(plain)) >= 2, plain.err
    assert losses(checked) == pytest.approx(losses(plain), rel=1e-6)


def cuts():
    for name, text in SCRIPTS.items():
        for move in MOVE.finditer(text):
            line = text.count("\n", 0, move.start()) + 1
            yield pytest.param(text[: move.start()] + text[move.end() :], id=f"{name}:{line}")


@pytest.mark.parametrize("text", list(cuts()))
def test_one_move_less_is_one_error(text, tmp_path):
    run = check(text, tmp_path)
    assert (run.status, run.codes) == (1, ["error[device-conflict]"]), run.err
    assert "Traceback" not in run.err, run.err
    assert len(re.findall(r"^train\.py:\d+:\d+: note", run.err, re.MULTILINE)) >= 2, run.err
    if "optimizer's state" not in run.err:  # its edit is to reorder lines
        mended = check(edited(text, run.err), tmp_path)
        assert (mended.status, mended.codes) == (0, []), run.err + mended.err
