"""Writes programs as text IR, runs passes on them, and reads the result back."""

import json
import re
from dataclasses import dataclass

from support import MLOWER, attempt

LINE = re.compile(r'  (?:%(\d+) = )?(\w+)(?: "(.*?)")?(.*) : (\w+)(\[.*?\]) ?(cpu|cuda:\d+)?')


@dataclass
class Value:
    op: str
    subject: str | None
    args: list
    attributes: dict
    number: float | None
    dtype: str
    shape: list
    device: str


def as_list(numbers):
    return "[" + ",".join(map(str, numbers)) + "]"


def run_passes(lines, folder, passes, *flags):
    path = folder / "program.ir"
    path.write_text("\n".join(lines) + "\n")
    return attempt(MLOWER, "opt", path, "--passes", passes, *flags)


def read_values(text):
    """The values of a dump that has one entry point, in order."""
    values = []
    for line in text.splitlines():
        if not re.match(r"  (%|output|store)", line):
            continue
        _, op, subject, middle, dtype, shape, device = LINE.match(line).groups()
        args = [values[int(number)] for number in re.findall(r"%(\d+)", middle)]
        attributes = dict(re.findall(r"(\w+)=(\S+)", middle))
        number = float(middle) if op == "constant" else None
        values.append(
            Value(op, subject, args, attributes, number, dtype, json.loads(shape), device)
        )
    return values
