"""
Checks that a later call of the model computes what the first does, by value numbering.

    if self.ramp is None:               call 1:  1 = linspace(0, 1, 5)   2 = add(x, 1)
        self.ramp = linspace(0, 1, 5)   call 2:                          2 = add(x, 1)
    return x + self.ramp

Both calls return number 2, so the description may make the ramp anew each time. Had the kept
tensor come from an input, it would have got a new number when the second call started.
"""

import enum
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from mlower.exporter.graph import is_random, returns_its_operand, storage_of, written_nodes
from mlower.exporter.literals import SYMBOLIC, plain_tensor
from mlower.exporter.marks import MARK, Moment, map_leaves
from mlower.exporter.recording import Record
from mlower.exporter.trace import Trace
from mlower.exporter.variables import Variable


class Source(enum.Flag):
    """What a value is computed from, beside constants."""

    NONE = 0
    DATA = enum.auto()  # inputs, random numbers, and variables that calls change
    WEIGHTS = enum.auto()  # which only training changes


def is_size(node: Any) -> bool:
    value = node.meta.get("val")
    return isinstance(value, SYMBOLIC) and value.node.hint is not None


class Numbering:
    def __init__(self, graph: Any, record: Record, table: dict[Hashable, int]) -> None:
        self.record, self.table = record, table
        self.numbers: dict[Any, int] = {}  # by node, and by storage for its last write
        self.sources: dict[Any, Source] = {}  # likewise
        self.variables: dict[Variable, Any] = {}  # the node of each
        self.lasting: set[Any] = set()  # the variables, and the views that Python keeps of them
        self.calls: list[tuple[bool, list[Any]]] = []  # the mode, and the numbers of all results
        self.written = {storage_of(n) for node in graph.nodes for n in written_nodes(node)}
        for node in graph.nodes:
            if node.target is MARK:
                self.read_mark(node)
            else:
                self.read_node(node)

    def number(self, key: Hashable) -> int:
        return self.table.setdefault(key, len(self.table))

    def contents(self, node: Any) -> tuple[int, int | None]:
        return self.numbers[node], self.numbers.get(storage_of(node))

    def define(self, node: Any, key: Hashable, source: Source) -> None:
        self.numbers[node], self.sources[node] = self.number(key), source

    def read_node(self, node: Any) -> None:
        source = Source.DATA if is_random(node) else Source.NONE
        if "constant" in node.meta:
            constant = plain_tensor(node.meta["constant"])
            self.define(node, (constant.dtype, constant.shape, constant.numpy().tobytes()), source)
            return
        for operand in node.all_input_nodes:
            if not is_size(operand):
                source |= self.sources[operand] | self.sources.get(storage_of(operand), Source.NONE)
        operands = torch.fx.map_arg((node.args, node.kwargs), self.operand_key)
        self.define(node, (str(node.target), repr(operands), node.meta["has_gradient"]), source)
        written = written_nodes(node)
        for operand in written:
            self.numbers[storage_of(operand)] = self.numbers[node]
            self.sources[storage_of(operand)] = source
        if returns_its_operand(node):
            first = node.args[0]
            self.numbers[node], self.sources[node] = self.numbers[first], self.sources[first]
            if first in self.lasting:
                self.lasting.add(node)

    def operand_key(self, node: Any) -> Any:
        return node.meta["val"].node.hint if is_size(node) else self.contents(node)

    def read_mark(self, node: Any) -> None:
        event, contents = self.record.marks.read(node)
        if event.moment is Moment.VARIABLES:
            self.define_variables(contents)
        elif event.moment is Moment.INPUTS:
            self.start_call(event.subject, *contents)
        elif event.moment is Moment.TARGETS:
            for name, target in contents.items():
                self.define(target, ("target", name), Source.DATA)
        elif event.moment is Moment.RESULTS:
            results, assigned, _ = contents
            changed = {v: n for v, n in self.variables.items() if storage_of(n) in self.numbers}
            self.calls[-1][1].append(
                map_leaves((results, assigned, changed), torch.fx.Node, self.contents)
            )

    def define_variables(self, nodes: dict[Variable, Any]) -> None:
        self.variables |= nodes
        for variable, node in nodes.items():
            source = Source.WEIGHTS if variable.is_trainable else Source.NONE
            changes = variable in self.record.assigned or storage_of(node) in self.written
            self.define(node, variable, Source.DATA if changes else source)

    def start_call(
        self, training: bool, inputs: dict[str, Any], renewed: dict[Variable, Any]
    ) -> None:
        if not self.calls:
            self.lasting = {node for node in self.numbers if isinstance(node, torch.fx.Node)}
            self.lasting -= set(inputs.values())
        else:
            replaced = {storage_of(self.variables[variable]) for variable in renewed}
            self.lasting = {node for node in self.lasting if storage_of(node) not in replaced}
            stale = Source.DATA | Source.WEIGHTS if training or self.calls[-1][0] else Source.DATA
            for key, source in self.sources.items():
                if source & stale and key not in self.lasting:
                    self.numbers[key] = self.number(object())
        self.define_variables(renewed)
        self.lasting.update(renewed.values())
        for node in self.variables.values():
            self.numbers.pop(storage_of(node), None)
        for name, node in inputs.items():
            self.define(node, ("input", name), Source.DATA)
        self.calls.append((training, []))


def check_repeats(traces: Sequence[Trace]) -> None:
    """All calls in one mode must be alike, whichever calls came before."""
    change = next((trace.record.change for trace in traces if trace.record.change), None)
    if not change:
        return
    table: dict[Hashable, int] = {}
    first: dict[bool, list[Any]] = {}
    for trace in traces:
        for training, results in Numbering(trace.graph, trace.record, table).calls:
            if first.setdefault(training, results) != results:
                change.refuse("and a later call depends on that")
