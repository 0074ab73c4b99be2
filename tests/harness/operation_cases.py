"""Turns lines of tests/operations/*.txt into a description."""

import json
import re

PARAMETERS = {
    "a": "torch.randn(5, 7)",
    "b": "torch.randn(5, 7)",
    "pos": "torch.rand(5, 7) + 0.5",
    "prob": "torch.rand(5, 7) * 0.9 + 0.05",
    "tied": "torch.randn(5, 7).round()",
    "row": "torch.randn(7)",
    "col": "torch.randn(5, 1)",
    "one": "torch.randn(())",
    "m": "torch.randn(7, 4)",
    "t": "torch.randn(3, 5, 7)",
    "u": "torch.randn(3, 7, 4)",
    "wide": "torch.randn(67, 1031)",
    "seq": "torch.randn(3, 6, 8)",
    "img": "torch.randn(2, 4, 9, 11)",
    "kernel": "torch.randn(6, 4, 3, 2)",
    "qkv": "torch.randn(3, 2, 4, 13, 8)",
}
INPUTS = {
    "idx": {"shape": [5], "dtype": "int64", "range": [0, 7]},
    "ids": {"shape": [5, 7], "dtype": "int64", "range": [0, 5]},
    "ints": {"shape": [5, 7], "dtype": "int32", "range": [-9, 9]},
    "octets": {"shape": [5, 7], "dtype": "uint8", "range": [0, 256]},
    "mask": {"shape": [5, 7], "dtype": "bool"},
}
STATE = {"edge": "torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 0.5, -2, 3])"}


def module(line):
    """The statements of a case as a module that returns a tuple."""
    *statements, result = line.split(" ;; ")
    layers = {"f": json.loads(statements.pop(0))} if line.startswith("{") else {}
    words = set(re.findall(r"(?<![.\w])\w+(?![=\w])", line))
    parameters, state = ({k: v for k, v in d.items() if k in words} for d in (PARAMETERS, STATE))
    names = [f"{name} = self.{name}" for name in [*parameters, *state, *layers]]
    ending = [f"result = {result}", "return result if isinstance(result, tuple) else (result,)"]
    return {
        "layers": layers,
        "parameters": parameters,
        "state": state,
        "inputs": [*INPUTS],
        "forward": [*names, *statements, *ending],
    }


def describe(lines):
    """A model that gives the results of all the cases in `lines`, which has them by name."""
    calls = [f"*self.{name}({', '.join(INPUTS)})" for name in lines]
    root = {
        "layers": {name: {"type": name} for name in lines},
        "inputs": [*INPUTS],
        "forward": [f"return {', '.join(calls)},"],
    }
    modules = {"Cases": root} | {name: module(line) for name, line in lines.items()}
    return {"mlower": 1, "modules": modules, "model": {"type": "Cases"}, "inputs": INPUTS}
