"""The reference pages and the JSON Schema say what the compiler does."""

import json
import re

import pytest
from mistakes import FLAGGED, SILENT, model
from support import MLOWER, MODELS, ROOT, attempt, run, write

pytestmark = pytest.mark.quick

FORMAT = (ROOT / "docs" / "format.md").read_text()
STEPS = (ROOT / "docs" / "training-steps.md").read_text()
DIAGNOSTICS = (ROOT / "docs" / "diagnostics.md").read_text()
SCHEMA = json.loads((ROOT / "frontend" / "description.schema.json").read_text())
DEFINITIONS = SCHEMA["$defs"]
STRAY = {"something_else": 0}


def block(page, language):
    return page.partition(f"```{language}\n")[2].partition("```")[0]


def first_column(page, heading):
    rows = page.partition(f"| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    return {name for row in rows for name in re.findall(r"`(.*?)`", row.split("|")[1])}


def accepted_keys(doc, folder):
    """The compiler lists them when it meets a key that is near to none."""
    said = attempt(MLOWER, "check", write(doc, folder)).stderr
    return set(said.partition("help: the keys are: ")[2].split())


def schema_keys(schema):
    return set(schema["properties"]) - {"comment"}


@pytest.mark.parametrize(
    ("doc", "schema", "heading"),
    [
        (model(**STRAY), SCHEMA, "key"),
        (model(module=STRAY), DEFINITIONS["module"], "key of a module"),
        (model(inputs={"x": STRAY}), DEFINITIONS["input"], "key of an input"),
        (model(entries={"more": STRAY}), DEFINITIONS["entry"], "key of an entry"),
    ],
)
def test_keys(doc, schema, heading, tmp_path):
    assert (
        accepted_keys(doc, tmp_path) == schema_keys(schema) == first_column(FORMAT + STEPS, heading)
    )


def test_keys_of_optimizers(tmp_path):
    kinds = DEFINITIONS["optimizer"]["properties"]["type"]["enum"]
    keys = [accepted_keys(model(optimizers=[{"type": k, **STRAY}]), tmp_path) for k in kinds]
    assert all(keys)
    assert set().union(*keys) == schema_keys(DEFINITIONS["group"]) | {"type", "groups"}


@pytest.fixture
def validator():
    """It is imported here, so that the other tests can be collected on a machine without it."""
    from jsonschema import Draft202012Validator

    Draft202012Validator.check_schema(SCHEMA)
    return Draft202012Validator(SCHEMA)


def test_schema_accepts_what_compiles(validator):
    examples = [json.loads(path.read_text()) for path in MODELS.glob("*.json")]
    for doc in [*examples, *SILENT.values(), json.loads(block(FORMAT, "json"))]:
        validator.validate(doc)


@pytest.mark.parametrize(
    "doc",
    [
        FLAGGED["misspelt_key"][0],
        FLAGGED["later_format"][0],
        model(layers={"more": [{"in_features": 3}]}),
        model(optimizers=[{"type": "SGD", "groups": [{"type": "SGD"}]}]),
    ],
)
def test_schema_refuses(doc, validator):
    assert not validator.is_valid(doc)


def test_the_example_compiles(tmp_path):
    assert run(MLOWER, "check", write(json.loads(block(FORMAT, "json")), tmp_path)).stderr == ""


def test_limits():
    header = (ROOT / "frontend" / "bounds.h").read_text().replace("(int64_t)", "")
    values = re.findall(r"MAX_\w+ (?:= |\()(\d+)(?: << (\d+))?", header)
    table = re.findall(r"\| ([\d,]+) \|$", FORMAT.partition("## Limits")[2], re.MULTILINE)
    assert table == [f"{int(number) << int(shift or 0):,}" for number, shift in values]


def test_every_code_has_a_cure():
    codes = re.findall(r'^CODE\(\w+, "(.*)"', (ROOT / "ir" / "diagnostics.def").read_text(), re.M)
    rows = re.findall(r"^\| `([a-z-]+)` \| .+ \| .+ \|$", DIAGNOSTICS, re.MULTILINE)
    assert sorted(rows) == sorted(codes)


def test_the_sample_diagnostic(tmp_path):
    said = attempt(MLOWER, "check", write(FLAGGED["misspelt_function"][0], tmp_path)).stderr
    assert said.replace(f"{tmp_path}/", "") == block(DIAGNOSTICS, "text")
