"""The exact wording of the frontend's diagnostics, and the text under each caret.

A case of messages/*.txt is a line, and then what `mlower check` says of it, indented. ` ;; `
separates the parts of the line: JSON to merge into a small model (where `"-"` drops a key), flags
for the command, and statements to put between the model's two layers, where `h` has shape [8, 6].
"""

import json
import re

import pytest
from mistakes import between
from support import MLOWER, TESTS, attempt, write

# A position, a message, and the source line with a caret below it.
POINTED = re.compile(
    r"^\S*model\.json:\d+:\d+: (.*)\n *\d+ \| (.*)\n *\| ( *)(\^~*)$", re.MULTILINE
)


def merged(base, patch):
    if not (isinstance(base, dict) and isinstance(patch, dict)):
        return patch
    both = base | {key: merged(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in both.items() if value != "-"}


def marked(match):
    message, source, margin, caret = match.groups()
    return f"{message}  «{source[len(margin) :][: len(caret)]}»"


def messages(case, folder):
    parts = case.split(" ;; ")
    patches = [json.loads(part) for part in parts if part.startswith('{"')]
    flags = [word for part in parts if part.startswith("--") for word in part.split(" ", 1)]
    doc = between(*(part for part in parts if not part.startswith(('{"', "--"))))
    for patch in patches:
        doc = merged(doc, {"modules": patch} if "Net" in patch else patch)
    done = attempt(MLOWER, "check", write(doc, folder), *flags, timeout=60)
    assert done.returncode == ("error[" in done.stderr), done.stderr
    text = re.sub(r"\S*model\.json: ", "", POINTED.sub(marked, done.stderr))
    return [line for line in text.splitlines() if line]


def all_cases():
    for path in sorted((TESTS / "frontend" / "messages").glob("*.txt")):
        for number, block in enumerate(path.read_text().split("\n\n"), 1):
            case, *expected = block.splitlines()
            yield pytest.param(case, [line[2:] for line in expected], id=f"{path.stem}{number}")


@pytest.mark.parametrize(("case", "expected"), list(all_cases()))
def test_message(case, expected, tmp_path):
    assert messages(case, tmp_path) == expected
