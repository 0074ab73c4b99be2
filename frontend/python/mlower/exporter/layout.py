"""Lays a description out as text."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlower.errors import Line
from mlower.exporter.statements import Printed

WIDTH = 120


class Row(NamedTuple):
    text: str
    origin: Line | None = None  # if it is a statement


def has_statements(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(isinstance(item, Printed) or has_statements(item) for item in items)


def fits_on_a_row(value: Any, start: str) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    is_leaf = "type" in value and not any(
        isinstance(item, dict | list) and len(str(item)) > 40 for item in items
    )
    is_short = is_leaf or len(start + json.dumps(value, ensure_ascii=False)) < WIDTH
    return is_short and not has_statements(value)


def lay_out(value: Any, indent: str = "", label: str = "", end: str = "") -> Iterator[Row]:
    """JSON with a row for each statement, and for each layer that holds no others."""
    if fits_on_a_row(value, indent + label):
        text = f"{indent}{label}{json.dumps(value, ensure_ascii=False)}{end}"
        yield Row(text, value.line if isinstance(value, Printed) else None)
        return
    if isinstance(value, list):
        brackets, items = "[]", [("", item) for item in value]
    else:
        brackets = "{}"
        items = [(f"{json.dumps(key, ensure_ascii=False)}: ", item) for key, item in value.items()]
    yield Row(f"{indent}{label}{brackets[0]}")
    for count, (key, item) in enumerate(items, 1):
        yield from lay_out(item, indent + "  ", key, "," if count < len(items) else "")
    yield Row(f"{indent}{brackets[1]}{end}")
