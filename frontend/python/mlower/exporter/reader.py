"""Reads the first call of a trace into steps."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from mlower.errors import ExportError, Line
from mlower.exporter.functions import Function, add_function, splice_hook
from mlower.exporter.graph import node_lines, returns_its_operand, unchanged_operand, written_nodes
from mlower.exporter.literals import (
    SYMBOLIC,
    is_from_data,
    literal,
    refuse_symbol,
    size_expression,
    tensor_literal,
)
from mlower.exporter.marks import MARK, Event, map_leaves
from mlower.exporter.operations import spell
from mlower.exporter.source import definition_line, user_line
from mlower.exporter.steps import Call, Flow, Part, Role, Step, Value, placeholder, structure
from mlower.exporter.trace import Trace
from mlower.exporter.tree import Kind, Place
from mlower.exporter.variables import Variable

# The tracer's own checks of shapes and types, which the compiler makes for itself.
STATIC_CHECKS = ("aten._assert_tensor_metadata", "aten._assert_scalar", "aten.sym_constrain")
ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
SHORT_NAMES = {"scaled_dot_product_attention": "attention", "lift_fresh_copy": "constant"}

# The value of each variable, and of each module by its id.
Members = Mapping[Variable | int, Value]


def first_line(lines: Any) -> Line | None:
    return next(iter(lines), None)


def converted(source: str, own: Any, pair: tuple[Any, Any]) -> str:
    """What one way leaves, in the type that both ways share."""
    if isinstance(own, torch.fx.Node):
        return source
    if tensor := next((each for each in pair if isinstance(each, torch.fx.Node)), None):
        return f"torch.scalar_tensor({source}, dtype={literal(tensor.meta['val'].dtype)})"
    if isinstance(own, float | torch.SymFloat):
        return source
    is_float = any(isinstance(each, float | torch.SymFloat) for each in pair)
    return f"{'float' if is_float else 'int'}({source})"


@dataclass
class Condition:
    """One on data, whose ways are being read."""

    start: Step
    numbers: dict[Any, Value]  # as they were at the start
    nodes: list[Any] = field(default_factory=list)  # of the present way
    turn: Step = field(init=False)  # between the ways
    # As the first way left them.
    first_numbers: dict[Any, Value] = field(init=False)
    first_values: dict[Any, Any] = field(init=False)
    merged: list[Value] = field(default_factory=list)


class Reader:
    def __init__(self, trace: Trace, root: Place, members: Members) -> None:
        self.trace, self.root, self.members = trace, root, members
        self.flow = Flow([], [], {})
        self.values: dict[Any, Any] = {}  # by node: a Value, a list of them, or a size
        self.hooked: dict[Value, Value] = {}  # what stands for a value that has a gradient hook
        self.hidden: set[Value] = set()  # made inside a function, so its caller cannot read them
        self.steps: list[Step] = []  # of the part or the function that is being read
        self.calls: list[Call] = []
        self.whole: Step | None = None  # a call that is under way, and whose nodes are skipped
        self.function: Function | None = None
        self.has_gradient = True
        self.call_count = 0
        self.numbers: dict[Any, Value] = {}  # by the symbol of each size or number from data
        self.conditions: list[Condition] = []

    def value_of(self, node: Any) -> Any:
        if "constant" in node.meta and node not in self.values:
            self.values[node] = Value("constant", constant=tensor_literal(node.meta["constant"]))
        value = self.values.get(node)
        if value is None or (isinstance(value, Value) and value in self.hidden):
            raise ExportError(
                "this keeps a tensor from inside a hook, a function or one way of a condition; "
                "return it, or assign it in both ways"
            )
        return self.hooked.get(value, value) if isinstance(value, Value) else value

    def lookup(self, contents: Any) -> Any:
        return map_leaves(contents, torch.fx.Node, self.value_of)

    def write(self, argument: Any, inputs: list[Value]) -> str:
        value = self.lookup(argument)
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.write(item, inputs) for item in value)}]"
        if isinstance(value, SYMBOLIC):
            return f"({size_expression(value, lambda symbol: self.write_symbol(symbol, inputs))})"
        return placeholder(inputs, value) if isinstance(value, Value) else literal(value)

    def write_symbol(self, symbol: Any, inputs: list[Value]) -> str:
        number = self.numbers.get(symbol)
        return (
            placeholder(inputs, number)
            if number and number not in self.hidden
            else refuse_symbol(symbol)
        )

    def name_numbers(self, example: Any, value: Any, line: Line | None) -> None:
        """Where a size from data first shows in a shape, a step reads it from there."""
        if isinstance(example, list | tuple) and isinstance(value, list | tuple):
            for pair in zip(example, value, strict=False):
                self.name_numbers(*pair, line)
        for axis, size in enumerate(example.shape if torch.is_tensor(example) else ()):
            symbol = size.node._expr if isinstance(size, SYMBOLIC) else None
            if symbol is not None and is_from_data(symbol) and symbol not in self.numbers:
                self.numbers[symbol] = Value("size")
                self.add_step(Step(f"_0.shape[{axis}]", [value], [self.numbers[symbol]]), line)

    def name_number(self, number: Any, value: Value) -> None:
        """The tracer has a truth value as `symbol == 1`."""
        for symbol in number.node._expr.free_symbols:
            self.numbers[symbol] = value

    def read_item(self, node: Any) -> None:
        number, value = node.meta["val"], Value("number")
        source = "int(_0)" if isinstance(number, torch.SymBool) else "_0.item()"
        step = Step(source, [self.value_of(node.args[0])], [value])
        self.add_step(step, first_line(node_lines(node)))
        self.name_number(number, value)

    def add_test(self, template: str, test: Any, event: Event, role: Role = Role.PLAIN) -> Step:
        step = Step("", [], has_effect=True, role=role)
        step.source = template.replace("{}", self.write(test, step.inputs), 1)
        return self.add_step(step, user_line(event.lines))

    def read_assert(self, event: Event, test: Any) -> None:
        self.add_test(f"assert {{}}, {event.subject!r}", test, event)

    def read_if(self, event: Event, test: Any) -> None:
        self.conditions.append(
            Condition(self.add_test("{}", test, event, Role.IF), dict(self.numbers))
        )

    def read_else(self, event: Event, contents: None) -> None:
        condition = self.conditions[-1]
        condition.turn = self.add_test("None", None, event, Role.ELSE)
        condition.first_numbers, condition.first_values = self.numbers, dict(self.values)
        self.leave_way(condition)

    def leave_way(self, condition: Condition) -> None:
        """Where a call has returned its operand, the tracer goes on naming the tensor after it."""
        self.numbers = dict(condition.numbers)
        for node in filter(returns_its_operand, condition.nodes):
            self.values[node] = self.values.get(node.args[0])
        condition.nodes = []

    def read_end_if(self, event: Event, pairs: Any) -> None:
        condition = self.conditions[-1]
        condition.merged = [Value(name) for name in event.subject]
        second_way = self.steps[self.steps.index(condition.turn) :]
        del self.steps[-len(second_way) :]
        ways = (condition.first_numbers, condition.first_values), (self.numbers, self.values)
        for way, known in enumerate(ways):
            self.steps += second_way if way else []
            self.numbers, self.values = known
            for pair, merged in zip(pairs, condition.merged, strict=True):
                step = Step("", [], [merged], role=Role.MERGE)
                step.source = converted(self.write(pair[way], step.inputs), pair[way], pair)
                self.add_step(step, condition.start.line).has_gradient = True
        self.whole = self.add_test("None", None, event, Role.END)

    def read_merged(self, event: Event, results: Any) -> None:
        condition, self.whole = self.conditions.pop(), None
        inside = self.steps[self.steps.index(condition.start) :]
        self.hidden.update(*(step.outputs for step in inside))
        self.hidden.difference_update(condition.merged)
        self.leave_way(condition)
        for result, merged in zip(results, condition.merged, strict=True):
            if isinstance(result, SYMBOLIC):
                self.name_number(result, merged)
            else:
                self.values[result] = merged
                self.name_numbers(result.meta["val"], merged, condition.start.line)

    def read_list(self, event: Event, contents: Any) -> None:
        """It is made before the outermost of the conditions that it is older than."""
        (token, items), start = contents, self.conditions[-event.subject].start
        self.values[token] = Value("items")
        step = Step("", [], [self.values[token]], line=start.line, calls=start.calls)
        step.source, step.has_gradient = self.write(items, step.inputs), start.has_gradient
        self.steps.insert(self.steps.index(start), step)

    def read_append(self, event: Event, contents: Any) -> None:
        step = Step("_0.append(_1)", list(self.lookup(contents)), has_effect=True)
        self.add_step(step, user_line(event.lines))

    def add_step(self, step: Step, line: Line | None) -> Step:
        step.line, step.calls = line, tuple(self.calls)
        step.has_gradient = self.has_gradient or self.function is not None
        self.steps.append(step)
        return step

    def read_variables(self, event: Event, nodes: dict[Variable, Any]) -> None:
        self.values |= {node: self.members[variable] for variable, node in nodes.items()}

    def read_inputs(self, event: Event, contents: Any) -> None:
        self.call_count += 1
        if self.call_count > 1:
            return
        if write := next((step for step in self.steps if step.has_effect), None):
            reason = "`train()` or `eval()` writes into a tensor here; turn that off for the export"
            raise ExportError(reason, write.line)
        self.flow.inputs = self.name_nodes(contents[0])

    def read_targets(self, event: Event, nodes: dict[str, Any]) -> None:
        self.flow.targets = self.name_nodes(nodes)

    def name_nodes(self, nodes: dict[str, Any]) -> list[Value]:
        self.values |= {node: Value(name) for name, node in nodes.items()}
        return [self.values[node] for node in nodes.values()]

    def read_results(self, event: Event, contents: Any) -> None:
        (name, line), (results, assigned, notes) = event.subject, self.lookup(contents)
        self.flow.parts[name] = Part(
            self.steps,
            list(results.values()),
            line,
            {self.members[variable]: value for variable, value in assigned.items()},
            {(self.members[id(place.holder)], k): value for (place, k), value in notes.items()},
        )
        self.steps = []

    def read_call(self, event: Event, tensors: Any) -> None:
        arguments: dict[Value, str] = {}
        for name, value in self.lookup(tensors):
            arguments.setdefault(value, name)
        self.calls.append(Call(event.subject, first_line(event.lines), arguments))

    def read_checkpoint(self, event: Event, contents: None) -> None:
        self.calls.append(Call(self.root, user_line(event.lines), {}, is_checkpoint=True))

    def read_return(self, event: Event, contents: None) -> None:
        self.calls.pop()

    def read_whole_call(self, event: Event, contents: Any) -> None:
        callee, (args, kwargs) = event.subject, contents
        step = self.whole = self.add_step(Step("", []), first_line(event.lines))

        def write(item: Any) -> str:
            return structure(item, lambda leaf: self.write(leaf, step.inputs))

        if isinstance(callee, Place):
            step.has_effect = bool(callee.buffers or callee.arguments.get("inplace"))
            callee = placeholder(step.inputs, self.members[id(callee.holder)])
        elif callee.startswith("."):
            step.has_effect, callee, args = callee.endswith("_"), write(args[0]) + callee, args[1:]
        words = [*map(write, args), *(f"{key}={write(item)}" for key, item in kwargs.items())]
        step.source = f"{callee}({', '.join(words)})"

    def read_whole_result(self, event: Event, result: Any) -> None:
        step, self.whole = self.whole, None
        assert step
        if step.source.startswith("_0.") and step.has_effect:
            self.values[result] = step.inputs[0]
            return

        def target(node: Any) -> str:
            self.values[node] = Value(step.inputs[0].name)
            return placeholder(step.outputs, self.values[node])

        step.targets = structure(result, target)

    def read_function(self, event: Event, nodes: Any) -> None:
        name, line = event.subject
        self.function = Function(name, line, list(self.lookup(nodes)), self.steps)
        self.steps = self.function.forward

    def read_backward(self, event: Event, contents: Any) -> None:
        assert self.function
        results, gradients = contents
        self.function.results = list(self.lookup(results))
        self.function.incoming = [Value("gradient") for _ in gradients]
        self.values |= dict(zip(gradients, self.function.incoming, strict=True))
        self.steps = self.function.backward

    def read_function_end(self, event: Event, contents: Any) -> None:
        function, (gradients, results) = self.function, contents
        assert function
        function.outgoing = list(self.lookup(gradients))
        self.steps, self.function = function.outer, None
        inner = function.forward + function.backward
        self.hidden.update(function.incoming, *(step.outputs for step in inner))
        places = [self.root, *(call.place for call in self.calls if not call.is_checkpoint)]
        owner = next((place for place in reversed(places) if place.kind is Kind.OWN), self.root)
        step = add_function(function, self.root, owner)
        self.add_step(step, user_line(event.lines) if self.call_count else function.line)
        if event.subject:
            lists = [*(part.steps for part in self.flow.parts.values()), self.steps]
            splice_hook(lists, self.hooked)
        else:
            self.values |= dict(zip(results, step.outputs, strict=True))

    def read_operation(self, node: Any) -> Any:
        inputs: list[Value] = []
        name, written = getattr(node.target, "_opname", ""), written_nodes(node)
        first = self.lookup(next(iter(node.args), None))
        if name == "lift_fresh_copy" and first.constant:
            source = first.constant
        elif name == "detach_" and node.args[0].target is torch.ops.aten.lift_fresh_copy.default:
            return first
        elif any("constant" in operand.meta for operand in written):
            raise ExportError("this writes into a tensor that no module keeps; make it a buffer")
        else:
            source = spell(node, lambda x: self.write(x, inputs), self.trace.written_storages)
        if source == "_0":
            return inputs[0]
        step = self.add_step(Step(source, inputs), first_line(node_lines(node)))
        step.has_effect = bool(written) or name == "_assert_async"
        result = node.meta.get("val")
        if result is None or written[:1] == [node.args[0] if node.args else None]:
            return first
        if torch.is_tensor(result):
            step.outputs = [Value(SHORT_NAMES.get(name, name))]
            return step.outputs[0]
        step.targets = structure(result, lambda _: placeholder(step.outputs, Value(name)))
        return step.outputs

    def read_node(self, node: Any) -> None:
        result = node.meta.get("val")
        if node.target is MARK:
            event, contents = self.trace.record.marks.read(node)
            getattr(self, f"read_{event.moment.name.lower()}")(event, contents)
        elif isinstance(result, (*SYMBOLIC, int, float)):
            self.values[node] = result
            if node.target in ITEMS and isinstance(result, SYMBOLIC) and not self.whole:
                self.read_item(node)
        elif self.whole or str(node.target).startswith(STATIC_CHECKS):
            # After a write, the tracer names a tensor after the node that wrote it.
            if written_nodes(node)[:1] == [*node.args[:1]] and node.args:
                self.values[node] = self.values.get(node.args[0])
        elif node.target is operator.getitem:
            operand = unchanged_operand(node)
            self.values[node] = (
                self.values[operand]
                if operand in self.values
                else self.values[node.args[0]][node.args[1]]
            )
        else:
            self.values[node] = self.read_operation(node)
            self.name_numbers(result, self.values[node], first_line(node_lines(node)))
            for condition in self.conditions:
                condition.nodes.append(node)

    def read(self) -> Flow:
        for node in self.trace.graph.nodes:
            self.has_gradient = node.meta["has_gradient"]
            try:
                if node.op == "call_function" and self.call_count <= 1:
                    self.read_node(node)
            except ExportError as error:
                calls = [call.line for call in reversed(self.calls)]
                line = user_line(
                    [error.line, *node_lines(node), *calls, definition_line(self.root.holder)]
                )
                raise ExportError(error.reason, line) from None
        return self.flow
