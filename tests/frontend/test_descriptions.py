"""Descriptions as editors save them, as people mistype them, and past any sensible size."""

import json
import resource
import subprocess

import pytest
from binaries import SANITIZED
from mistakes import between, model
from support import MLOWER, attempt, run, write

TEXT = json.dumps(model(comment="größe, 模型, 😀"), indent=2, ensure_ascii=False)
SAVED = {
    "bom": TEXT.encode("utf-8-sig"),
    "utf16": TEXT.encode("utf-16"),
    "utf16_big_endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf16_unmarked": TEXT.encode("utf-16-le"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": ("// a title\n" + TEXT).replace("\n", "\r").encode(),
    "tabs": TEXT.replace("  ", "\t").encode(),
    "one_line": json.dumps(json.loads(TEXT)).encode(),
    "sorted": json.dumps(json.loads(TEXT), sort_keys=True).encode(),
    "comments": ("// ein größerer\n" + TEXT.replace('"model":', '/* "root": */ "model":')).encode(),
    "trailing_commas": TEXT.replace('"lr": 0.01', '"lr": 0.01, // x\n').replace('"out"', '"out",').encode(),
}  # fmt: skip

# The file, with `@` where the caret goes; the diagnostic; and its help.
MISTYPED = [
    ("@", "error[syntax]: the file is empty", "a description is one JSON object, with the keys `mlower`, `model` and `inputs`"),
    ('{"a": @True}', "error[syntax]: `True` is not a JSON value", "JSON spells these `true` and `false`"),
    ('{"a": @None}', "error[syntax]: `None` is not a JSON value", "JSON spells this `null`"),
    ('{"a": @.5}', "error[syntax]: `.5` is not a JSON value", "JSON needs a digit before the point, as in `0.5`"),
    ('{"a": @-Infinity}', "error[syntax]: `-Infinity` is not a JSON value", "write it as an expression: \"float('-inf')\""),
    ('{"a": @NaN}', "error[syntax]: `NaN` is not a JSON value", "write it as an expression: \"float('nan')\""),
    ('{"a": @infer}', "error[syntax]: `infer` is not a JSON value", "put names and expressions in double quotes"),
    ('{"a": [@width]}', "error[syntax]: `width` is not a JSON value", "put names and expressions in double quotes"),
    ('{"a": 4 @* 3}', "error[syntax]: expected a comma or `}`", "put names and expressions in double quotes"),
    ('{"a": @(3, 3)}', "error[syntax]: expected a value", "JSON writes a tuple in square brackets"),
    ("{\"模型\": @'b'}", "error[syntax]: expected a value", "JSON strings take straight double quotes"),
    ("{@“a”: 1}", "error[syntax]: expected a key in double quotes", "JSON strings take straight double quotes"),
    ("{@a: 1}", "error[syntax]: expected a key in double quotes", None),
    ('{"a" @= 1}', "error[syntax]: expected `:` after the key", None),
    ('{\n@# note\n"a": 1}', "error[syntax]: expected a key in double quotes", "a comment starts with `//`"),
    ('{"a":@\u00a01}', "error[syntax]: expected a value", "this is a no-break space: type an ordinary one"),
    ('{"a": 1@ /* é */\n"b": 2}', "error[syntax]: a comma is missing here", None),
    ('{"a": [1,@, 2]}', "error[syntax]: expected a value", None),
    ('{"a": "x.to("@cpu")"}', "error[syntax]: the string ends before this", "inside a statement, put strings in single quotes"),
    ('{"a": @"x +\n y"}', "error[syntax]: this string has no closing quote on its line", "a long statement may go on in the next string while a bracket is open"),
    ('{"a": "C:@\\model"}', "error[syntax]: JSON has no such escape", "write a backslash as `\\\\`"),
    ('{"a": "@\\u0000"}', "error[syntax]: this escape is not a character of text", None),
    ('{"a": "@\\ud83d"}', "error[syntax]: this escape is not a character of text", None),
    ('{"a": @[1, 2', "error[syntax]: this `[` is never closed", None),
    ('{"a": [1, 2@}', "error[syntax]: expected `]`, not `}`", None),
    ('{"a": 1}@, "b": 2}', "error[syntax]: the description has ended before this", "look for a bracket that closes too early"),
    ("{@/* a", "error[syntax]: this comment is never closed", "end it with `*/`"),
    ('{"lr": 1, "b": 2, @"l\\u0072": 3}', "error[duplicate-key]: the key `lr` is given twice", None),
    ('{"a": @9223372036854775808}', "error[limit]: this int does not fit in 64 bits", None),
    ('{"a": "gr@\udcf6\udcdfe"}', "error[syntax]: the bytes here are not UTF-8 text", "give a text file, saved as UTF-8 or UTF-16"),
    ("@[]", "error[bad-value]: a description must be an object, not an array", None),
]  # fmt: skip

TOO_MUCH = {
    "json_nesting": '{"mlower": 1, "model": ' + "[" * 200_000 + "]" * 200_000 + "}",
    "json_values": "[" + "0," * 2_000_000 + "]",
    "bracket_nesting": between("h = " + "(" * 200_000 + "h" + ")" * 200_000),
    "signs": between("h = " + "-" * 200_000 + "h"),
    "long_sum": between("h = " + "h + " * 200_000 + "h"),
    "long_chain": between("h = h" + ".T" * 200_000),
    "long_name": between("h = " + "h" * 200_000),
    "const_chain": model(consts={f"c{i}": f"c{i + 1}" for i in range(20_000)}),
    "repeat": model(layers={"many": {"type": "ReLU", "repeat": 10**10}}),
    "two_of_itself": model(layers={"inner": {"type": "Net", "repeat": 2}}),
    "long_list": between("pad = [0] * 10 ** 12"),
    "doubled_string": between("s = 'a'", "while True: s += s"),
    "shape_overflow": between("h = h + torch.ones(2 ** 40, 2 ** 40).sum()"),
    "endless_steps": pytest.param(between("while True: pass"), marks=pytest.mark.large),
    "endless_operations": pytest.param(between("while True: h = h + 1"), marks=pytest.mark.large),
}


def explained(content, folder):
    folder.mkdir()
    (folder / "model.json").write_bytes(content)
    values = json.loads(run(MLOWER, "explain", folder / "model.json", "--json").stdout)["values"]
    return [(v["name"], v["device"], v["shape"], v["dtype"]) for v in values]


@pytest.mark.quick
@pytest.mark.parametrize("form", SAVED)
def test_saved(form, tmp_path):
    clean = explained(TEXT.encode(), tmp_path / "clean")
    assert clean and explained(SAVED[form], tmp_path / "dépôt de $modèles") == clean


@pytest.mark.parametrize(("text", "diagnostic", "help"), MISTYPED)
def test_mistyped(text, diagnostic, help, tmp_path):
    (tmp_path / "m.json").write_text(text.replace("@", ""), errors="surrogateescape")
    done = attempt(MLOWER, "check", tmp_path / "m.json", "--diagnostics", "json")
    (found,) = json.loads(done.stdout)
    lines_before = text.partition("@")[0].split("\n")
    assert done.returncode == 1
    assert ("{severity}[{code}]: {message}".format(**found), found["help"]) == (diagnostic, help)
    assert (found["line"], found["column"]) == (len(lines_before), len(lines_before[-1]) + 1)


@pytest.mark.parametrize(
    ("stem", "name"), [("my net.v2", "my_net_v2"), ("3d", "model_3d"), ("größe", "gr__e")]
)
def test_name_comes_from_the_file(stem, name, tmp_path):
    dump = run(MLOWER, "dump", write(model(), tmp_path, stem), "--after", "frontend").stdout
    assert dump.startswith(f'program "{name}"')


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))


@pytest.mark.parametrize("doc", TOO_MUCH.values(), ids=TOO_MUCH)
def test_too_much(doc, tmp_path):
    """In 2 GiB, with one diagnostic, and without quoting the whole file back."""
    (tmp_path / "m.json").write_text(doc if isinstance(doc, str) else json.dumps(doc))
    done = subprocess.run(
        [MLOWER, "check", tmp_path / "m.json"],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
        preexec_fn=None if SANITIZED else limit_memory,
    )
    assert done.returncode == 1 and len(done.stderr) < 4000, done.stderr[:2000]
    assert (done.stderr.count("error[limit]"), done.stderr.count("error[")) == (1, 1), done.stderr
