"""Each pass on a few lines of text IR, through `mlower opt`.

A file in tests/ir holds cases, each opened by `; case: NAME`. What stands before the first is
shared by all. These comments drive a case, and `...` in a pattern matches any text:

    ; passes: a,b        the passes to run, and further arguments of `mlower opt`
    ; CHECK: text        a later line of the output holds it
    ; CHECK-NEXT: text   the very next line holds it
    ; CHECK-NOT: text    no line holds it, from the match before to the match after
    ; CHECK-COUNT: 2 text   that many lines of the whole output hold it
    ; DIAGNOSTIC: text   standard error holds it; without one, standard error is empty
"""

import json
import re

import pytest
from support import MLOWER, MODELS, TESTS, attempt, run, settings

pytestmark = pytest.mark.quick


def cases():
    for path in sorted((TESTS / "ir").glob("*.ir")):
        shared, *parts = re.split(r"^; case: (\w+)$", path.read_text(), flags=re.MULTILINE)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            yield pytest.param(shared + text, id=f"{path.stem}-{name}")


def holds(line, pattern):
    return re.search(".*".join(map(re.escape, pattern.split("..."))), line) is not None


def check_lines(checks, lines):
    """The first check that `lines` fail, or None."""
    start, banned = 0, []
    for kind, pattern in [*checks, ("END", "")]:
        if kind == "CHECK-COUNT":
            count, text = pattern.split(" ", 1)
            if sum(holds(line, text) for line in lines) != int(count):
                return f"{kind}: {pattern}"
        elif kind == "CHECK-NOT":
            banned.append(pattern)
        else:
            found = next((i for i in range(start, len(lines)) if holds(lines[i], pattern)), None)
            if kind == "END":
                found = len(lines)
            if found is None or (kind == "CHECK-NEXT" and found != start):
                return f"{kind}: {pattern}"
            for text in banned:
                if any(holds(line, text) for line in lines[start:found]):
                    return f"CHECK-NOT: {text}"
            start, banned = found + 1, []
    return None


@pytest.mark.parametrize("text", list(cases()))
def test_pass(text, tmp_path):
    def directives(pattern):
        return re.findall(rf"^\s*; {pattern}: (.*)$", text, flags=re.MULTILINE)

    path = tmp_path / "case.ir"
    path.write_text(text)
    done = attempt(MLOWER, "opt", path, "--passes", *directives("passes")[-1].split())
    checks, diagnostics = directives(r"(CHECK[A-Z-]*)"), directives("DIAGNOSTIC")
    assert checks or diagnostics
    assert done.returncode == any("error[" in d for d in diagnostics), done.stderr
    assert bool(done.stderr) == bool(diagnostics), done.stderr
    assert [d for d in diagnostics if not holds(done.stderr, d)] == [], done.stderr
    assert check_lines(checks, done.stdout.splitlines()) is None, done.stdout


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("CHECK", "one"), ("CHECK-NEXT", "three"), ("CHECK-NOT", "t...e"), ("CHECK-COUNT", "1 t")],
)
def test_a_check_can_fail(kind, pattern):
    checks = [("CHECK", "one"), (kind, pattern)]
    assert check_lines(checks, ["one", "two", "three"]) == f"{kind}: {pattern}"


EXAMPLES = sorted(MODELS.glob("*.json"))


@pytest.mark.parametrize("model", EXAMPLES, ids=lambda path: path.stem)
def test_dumps_parse_and_print_back(model, tmp_path):
    """The first and the last graph of each model. The models take turns with those between."""
    # Further layers, and the unrolled heads of one model, only repeat the same forms.
    consts = json.loads(model.read_text()).get("consts", {})
    repeats = ["depth", "heads"] if model.stem == "complex_attention" else ["depth"]
    smaller = settings({name: 1 for name in repeats if name in consts})
    dumps = run(MLOWER, "dump", model, "--after", "all", "--device", "cuda", *smaller).stdout
    stages = re.split(r"^; after \S+\n", dumps, flags=re.MULTILINE)[1:]
    graphs = [text for text in stages if "stage=scheduled" not in text.partition("\n")[0]]
    assert len(graphs) >= 5
    for text in (graphs[0], graphs[1 + EXAMPLES.index(model) % (len(graphs) - 2)], graphs[-1]):
        (tmp_path / "dump.ir").write_text(text)
        assert run(MLOWER, "opt", tmp_path / "dump.ir").stdout == text
