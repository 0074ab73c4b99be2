"""Turns a trace into a flat list of steps, each with the module calls that it is inside."""

import inspect
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from mlower.errors import ExportError, Line
from mlower.exporter.literals import SYMBOLIC, literal, tensor_literal
from mlower.exporter.operations import spell, storage_of
from mlower.exporter.trace import MARK, Event, Slot, Trace, node_line
from mlower.exporter.tree import Kind, Path, Place

CHECKS = ("aten._assert", "aten.sym_constrain")
SHORT_NAMES = {"scaled_dot_product_attention": "attention", "lift_fresh_copy": "constant"}


@dataclass(eq=False)
class Value:
    """A tensor that a step makes or, if it has `paths`, a tensor or a module of the tree."""

    name: str  # a suggestion
    paths: list[Path] = field(default_factory=list)
    is_saved: bool = False  # in the weights file
    constant: str | None = None  # the expression for a tensor that belongs to no module


@dataclass(eq=False)
class Call:
    """One call of a module that is not built in."""

    place: Place
    line: Line | None
    arguments: dict[Value, str]  # forward's names for them


@dataclass(eq=False)
class Step:
    """`targets = source`. In both, `_0` and so on stand for `outputs` and for `inputs`."""

    source: str
    inputs: list[Value]
    outputs: list[Value]
    targets: str = "_0"
    has_effect: bool = False
    has_gradient: bool = True
    line: Line | None = None
    calls: tuple[Call, ...] = ()


@dataclass
class Flow:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The tracer hands back other objects over the same memory."""
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()


def tree_values(root: Place) -> dict[Any, Value]:
    """By a module's id, and by a tensor's identity."""
    values: dict[Any, Value] = {}

    def add(key: Any, path: Path, is_tied: bool) -> None:
        value = values.setdefault(key, Value(path[-1] if path else "model"))
        # Buffers cannot be tied, so one copy does all the work: that which PyTorch loads last.
        value.paths = [*value.paths, path] if is_tied else [path]

    for place in root.walk():
        add(id(place.holder), place.path, not place.named("buffers", "state"))
        for name, tensor in (place.parameters | place.buffers | place.state).items():
            add(identity(tensor), (*place.path, name), name in place.parameters)
            values[identity(tensor)].is_saved = name not in place.state
    return values


def writes_first_argument(node: Any) -> bool:
    arguments = node.target._schema.arguments if hasattr(node.target, "_schema") else []
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def placeholder(values: list[Value], value: Value) -> str:
    values.append(value)
    return f"_{len(values) - 1}"


def structure(contents: Any, write: Any) -> str:
    if isinstance(contents, tuple | list):
        return f"({''.join(f'{structure(item, write)}, ' for item in contents)})"
    return str(write(contents))


class Reader:
    def __init__(self, trace: Trace, tree: dict[Any, Value]) -> None:
        self.trace, self.tree = trace, tree
        self.values: dict[Any, Any] = {}  # by node: a Value, a list of them, or a size
        self.steps: list[Step] = []
        self.calls: list[Call] = []
        self.layers: list[Step] = []  # the calls of built-in layers that are under way
        self.has_gradient = True
        graphs = [module.graph for module in trace.program.graph_module.modules()]
        self.written = {storage_of(n) for g in graphs for n in g.nodes if writes_first_argument(n)}

    def lookup(self, argument: Any) -> Any:
        return torch.fx.map_arg(argument, self.values.__getitem__)

    def add_step(self, source: str, inputs: list[Value], line: Line | None) -> Step:
        step = Step(source, inputs, [], line=line, calls=tuple(self.calls))
        step.has_gradient = self.has_gradient
        self.steps.append(step)
        return step

    def keep(self, value: Value) -> Value:
        """The same contents, whatever is assigned to the tree later."""
        if not value.paths:
            return value
        step = self.add_step("_0.clone()", [value], None)
        step.outputs = [Value(value.name)]
        return step.outputs[0]

    def assign(self, changes: Mapping[Value, Value]) -> None:
        """State that nothing reads is only a note that forward leaves, and is dropped."""
        read = {value for step in self.steps for value in step.inputs}
        kept = {old: self.keep(new) for old, new in changes.items() if old.is_saved or old in read}
        for old, new in kept.items():
            inputs = [old]
            self.add_step(f"_0 = {self.write(new, inputs)}", inputs, None).has_effect = True

    def write(self, argument: Any, inputs: list[Value]) -> str:
        value = self.values[argument] if isinstance(argument, torch.fx.Node) else argument
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.write(item, inputs) for item in value)}]"
        if isinstance(value, Value):
            return value.constant or placeholder(inputs, value)
        return literal(value)

    def start_layer(self, event: Event, tensors: list[Value]) -> None:
        inputs = [self.tree[id(event.place.holder)]]

        def write(item: Any) -> str:
            return self.write(tensors[item.index] if isinstance(item, Slot) else item, inputs)

        args, kwargs = event.contents
        words = [structure(item, write) for item in args]
        words += [f"{key}={structure(item, write)}" for key, item in kwargs.items()]
        step = self.add_step(f"_0({', '.join(words)})", inputs, event.line)
        step.has_effect = bool(event.place.buffers or event.place.arguments.get("inplace"))
        self.layers.append(step)

    def end_layer(self, step: Step, event: Event, nodes: Sequence[Any]) -> None:
        def target(item: Any) -> str:
            value = Value(event.place.path[-1])
            if isinstance(item, Slot):
                self.values[nodes[item.index]] = value
            return placeholder(step.outputs, value)

        step.targets = structure(event.contents, target)

    def start_call(self, event: Event, tensors: list[Value]) -> None:
        module, (args, kwargs) = event.place.holder, event.contents
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        given = dict(zip([*names, *["x"] * len(args)], args, strict=False)) | kwargs
        arguments: dict[Value, str] = {}
        for name in sorted(
            given, key=lambda name: names.index(name) if name in names else len(names)
        ):
            for leaf in pytree.tree_leaves(given[name]):
                if isinstance(leaf, Slot):
                    arguments.setdefault(tensors[leaf.index], name)
        self.calls.append(Call(event.place, event.line, arguments))

    def read_mark(self, node: Any) -> None:
        event, nodes = self.trace.events[node.args[0]], node.args[1]
        if self.layers and event.is_start:
            self.layers.append(self.layers[-1])
        elif self.layers:
            step = self.layers.pop()
            if not self.layers:
                self.end_layer(step, event, nodes)
        elif not event.is_start:
            self.calls.pop()
        elif event.place.kind is Kind.BUILT_IN:
            self.start_layer(event, self.lookup(nodes))
        else:
            self.start_call(event, self.lookup(nodes))

    def read_operation(self, node: Any) -> Any:
        inputs: list[Value] = []
        first = self.lookup(next(iter(node.args), None))
        name = getattr(node.target, "_opname", "")
        if name == "lift_fresh_copy" and first.constant:
            source = first.constant
        elif name == "detach_" and node.args[0].target is torch.ops.aten.lift_fresh_copy.default:
            return first
        else:
            source = spell(node, lambda x: self.write(x, inputs), self.written)
        if source == "_0":
            return inputs[0]
        step = self.add_step(source, inputs, node_line(node))
        # Batch statistics are written in place, though the schemas do not say so.
        step.has_effect = writes_first_argument(node) or name in ("batch_norm", "instance_norm")
        if writes_first_argument(node):
            return first
        result = node.meta["val"]
        if torch.is_tensor(result):
            step.outputs = [Value(SHORT_NAMES.get(name, name))]
            return step.outputs[0]
        step.targets = structure(result, lambda _: placeholder(step.outputs, Value(name)))
        return step.outputs

    def read_region(self, node: Any) -> Any:
        """The tracer puts what is under `no_grad` or `autocast` in a graph of its own."""
        at = next(i for i, arg in enumerate(node.args) if getattr(arg, "op", "") == "get_attr")
        outer = self.has_gradient
        if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            self.has_gradient = node.args[0]
        elif node.args[2]:
            raise ExportError("a description has no autocast; build it with `--precision bf16`")
        graph = getattr(node.graph.owning_module, node.args[at].target).graph
        results = self.read_graph(graph, node.args[at + 1 :])
        self.has_gradient = outer
        return results

    def read_node(self, node: Any) -> None:
        higher_order = torch.ops.higher_order
        result = node.meta.get("val")
        for size in result.shape if torch.is_tensor(result) else ():
            literal(size)  # refuses a size that depends on data, at the line that made it
        if node.target is MARK:
            self.read_mark(node)
        elif node.target in (
            higher_order.wrap_with_set_grad_enabled,
            higher_order.wrap_with_autocast,
        ):
            self.values[node] = self.read_region(node)
        elif isinstance(result, (*SYMBOLIC, int, float)):
            literal(result)  # likewise
            self.values[node] = result
        elif node.target is operator.getitem and self.values[node.args[0]]:
            self.values[node] = self.values[node.args[0]][node.args[1]]
        elif self.layers or str(node.target).startswith(CHECKS):
            self.values[node] = None
        else:
            self.values[node] = self.read_operation(node)

    def read_graph(self, graph: Any, arguments: Sequence[Any]) -> Any:
        self.values.update(
            zip(graph.find_nodes(op="placeholder"), self.lookup(arguments), strict=True)
        )
        for node in graph.nodes:
            if node.op == "call_function":
                try:
                    self.read_node(node)
                except ExportError as error:
                    raise ExportError(error.reason, error.line or node_line(node)) from None
        return self.lookup(graph.output_node().args[0])


def live_steps(steps: Sequence[Step], outputs: Sequence[Value]) -> Iterator[Step]:
    """Last first."""
    needed = set(outputs)
    for step in reversed(steps):
        if step.has_effect or needed.intersection(step.outputs):
            needed.update(step.inputs)
            yield step


def read_flow(trace: Trace, tree: dict[Any, Value], input_names: Sequence[str]) -> Flow:
    program, inputs = trace.program, [Value(name) for name in input_names]
    stored, given = program.state_dict | program.constants, iter(inputs)
    arguments = []
    for spec in program.graph_signature.input_specs:
        tensor = stored.get(spec.target)
        if tensor is None:
            arguments.append(next(given))
        else:
            arguments.append(
                tree.get(identity(tensor)) or Value("", constant=tensor_literal(tensor))
            )

    reader = Reader(trace, tree)
    results = reader.read_graph(program.graph, arguments)
    outputs, new_values = list(results[: len(trace.outputs)]), results[len(trace.outputs) :]
    if trace.assigned:
        outputs = [reader.keep(value) for value in outputs]
        members = {path: value for value in tree.values() for path in value.paths}
        reader.assign(
            {
                members[path]: new
                for path, new in zip(trace.assigned, new_values, strict=True)
                if path in members
            }
        )
    return Flow(inputs, list(live_steps(reader.steps, outputs))[::-1], outputs)
