"""Runs `torch.export`, and marks in the graph where each module's call starts and ends."""

import contextlib
import copy
import functools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from mlower.errors import ExportError, Line
from mlower.exporter.calling import Convention, name_results
from mlower.exporter.source import current_line, raising_line
from mlower.exporter.tree import MODULE_INTERNALS, Kind, Path, Place

PROBED_BATCHES = (*range(2, 66), 256, 1024)


@torch.library.custom_op("mlower::mark", mutates_args=())
def mark(event: int, tensors: list[torch.Tensor]) -> None:
    """Does nothing, and stays in the graph."""


mark.register_fake(lambda event, tensors: None)
MARK = torch.fx.node.has_side_effect(torch.ops.mlower.mark.default)


@dataclass
class Event:
    """A call's start, with its arguments, or its end, with its result. Tensors are `Slot`s."""

    place: Place
    is_start: bool
    contents: Any
    line: Line | None


@dataclass
class Slot:
    index: int  # among the mark's tensors


@dataclass
class Trace:
    program: Any = None
    events: list[Event] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    assigned: list[Path] = field(default_factory=list)  # buffers; their values follow the outputs
    returns_as_is: bool = True  # the outputs are all that forward returns, with no nesting
    in_evaluation: set[int] = field(default_factory=set)  # the ids of such modules


class LineRecorder(torch.overrides.TorchFunctionMode):
    """Gives each node its line. The tracer's own record leaves out all functions but `forward`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch.fx.traceback.annotate({"line": current_line()}):
            return function(*args, **kwargs or {})


class OneDevice(torch.overrides.TorchFunctionMode):
    """Keeps every tensor on one device, so that a model traces whatever devices its code names."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0]
        if function is torch.Tensor.to and args[1:] and type(args[1]) in (str, int, torch.device):
            args = (args[0], self.device, *args[2:])
        keywords = {k: self.device if k == "device" else v for k, v in (kwargs or {}).items()}
        return function(*args, **keywords)


def node_line(node: Any) -> Line | None:
    line: Line | None = node.meta.get("custom", {}).get("line")
    return line


def symbolic_len(sized: Any) -> Any:
    """Python's own must give an int, which would fix the batch size."""
    return sized.shape[0] if torch.is_tensor(sized) and sized.dim() else len(sized)


def add_event(trace: Trace, place: Place, is_start: bool, contents: Any) -> None:
    tensors: list[torch.Tensor] = []

    def to_slot(tensor: torch.Tensor) -> Slot:
        tensors.append(tensor)
        return Slot(len(tensors) - 1)

    contents = pytree.tree_map_only(torch.Tensor, to_slot, contents)
    trace.events.append(Event(place, is_start, contents, current_line()))
    # The tracer sees only the calls that have a tensor.
    mark(len(trace.events) - 1, tensors or [torch.empty(0)])


def watch(trace: Trace, place: Place) -> None:
    def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
        add_event(trace, place, True, (args, kwargs))
        if place.kind is not Kind.BUILT_IN:
            return None
        # If a layer returned its argument itself, the tracer would take the two for one.
        return pytree.tree_map_only(torch.Tensor, torch.ops.aten.alias, (args, kwargs))

    def after(module: nn.Module, args: Any, result: Any) -> None:
        add_event(trace, place, False, result if place.kind is Kind.BUILT_IN else None)

    place.holder.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
    place.holder.register_forward_hook(after)


@contextlib.contextmanager
def borrowed(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Undoes all that is done to these modules' attributes, hooks and modes."""
    saved = [dict(vars(module)) for module in modules]
    for module in modules:
        for name in MODULE_INTERNALS & vars(module).keys():
            vars(module)[name] = copy.copy(vars(module)[name])
    try:
        yield
    finally:
        for module, attributes in zip(modules, saved, strict=True):
            vars(module).clear()
            vars(module).update(attributes)


def attributes(root: Place) -> dict[tuple[Place, str], Any]:
    """The buffers and numbers of every module."""
    return {
        (place, name): value
        for place in root.walk()
        if isinstance(place.holder, nn.Module)
        for name, value in (vars(place.holder) | place.holder._buffers).items()
        if isinstance(value, int | float) or name in place.buffers or name in place.state
    }


def take_assignments(root: Place, before: Mapping[tuple[Place, str], Any]) -> dict[Path, Any]:
    """What forward has assigned to buffers, which the tracer would lose. It is undone."""
    assigned = {}
    for (place, name), new in attributes(root).items():
        old, path = before.get((place, name), new), (*place.path, name)
        if torch.is_tensor(old) and torch.is_tensor(new):
            if new is not old:
                place.holder._buffers[name], assigned[path] = old, new
        elif type(new) is not type(old) or new != old:
            raise ExportError(f"forward changes `{'.'.join(path)}`; keep such a number in a buffer")
    return assigned


class Harness(nn.Module):
    """Takes and returns flat tuples of tensors, and registers every module for the tracer."""

    def __init__(self, modules: Sequence[nn.Module], run: Any) -> None:
        super().__init__()
        self.parts, self.run = nn.ModuleList(modules), run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(tensors)


@dataclass
class Tracer:
    root: Place
    convention: Convention
    needs_gradients: bool

    @property
    def device(self) -> torch.device:
        return next((each.device for each in self.root.holder.parameters()), torch.device("cpu"))

    def call_model(self, trace: Trace, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        model = self.root.holder
        before = attributes(self.root)
        with (
            torch.fx.traceback.preserve_node_meta(),
            LineRecorder(),
            OneDevice(self.device),
            self.device,
        ):
            result = self.convention.call(
                model, dict(zip(self.convention.inputs, tensors, strict=True))
            )
        assigned = take_assignments(self.root, before)
        named = name_results(result, self.convention.outputs)
        trace.outputs, trace.assigned = list(named), list(assigned)
        trace.returns_as_is = torch.is_tensor(result) or (
            isinstance(result, tuple | list) and all(map(torch.is_tensor, result))
        )
        return (*named.values(), *assigned.values())

    def prepare(self, trace: Trace, places: Sequence[Place]) -> Harness:
        for place in places:
            # As buffers, tensor attributes may be written and assigned.
            for name in place.state.keys() & vars(place.holder).keys():
                place.holder.register_buffer(name, vars(place.holder).pop(name), persistent=False)
            if place is not self.root:
                watch(trace, place)
        inside = {id(child) for place in places for child in place.holder.children()}
        tops = [place.holder for place in places if id(place.holder) not in inside]
        return Harness(tops, functools.partial(self.call_model, trace))

    def run(self, training: bool, batch: int | None) -> Trace:
        """`batch`, unless it is None, is the size of the first axes that are left symbolic."""
        trace = Trace()
        by_module = {id(p.holder): p for p in self.root.walk() if isinstance(p.holder, nn.Module)}
        places = list(by_module.values())
        # Copies, as the tracer takes one tensor given twice for one input.
        examples = tuple(
            t.detach().to(self.device).clone(memory_format=torch.contiguous_format)
            for t in self.convention.inputs.values()
        )
        axes = tuple(
            {0: torch.export.Dim.AUTO} if t.shape[:1] == (batch,) else {} for t in examples
        )
        with borrowed([place.holder for place in places]), self.tracing(batch):
            harness = self.prepare(trace, places).train(training)
            trace.in_evaluation = {id(p.holder) for p in places if not p.holder.training}
            trace.program = torch.export.export(
                harness, examples, dynamic_shapes=(axes,), strict=False
            )
        return trace

    @contextlib.contextmanager
    def tracing(self, batch: int | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            # By default, the tracer takes a size of 1 for a constant.
            stack.enter_context(shape_config.patch(backed_size_oblivious=batch == 1))
            for place in self.root.walk():
                source = sys.modules.get(type(place.holder).__module__)
                if source and not (hasattr(source, "len") or source.__name__.startswith("torch.")):
                    stack.enter_context(mock.patch.object(source, "len", symbolic_len, create=True))
            if self.needs_gradients:
                apply: Any = classmethod(refuse_own_backward)
                stack.enter_context(mock.patch.object(torch.autograd.Function, "apply", apply))
            try:
                yield
            except ExportError:
                raise
            except Exception as error:
                raise explain(error) from error

    def both_modes(self) -> tuple[Trace, Trace]:
        """In training, then in evaluation: for any batch size, unless the model depends on it."""
        batch = next(
            (len(tensor) for tensor in self.convention.inputs.values() if tensor.dim()), None
        )
        with contextlib.suppress(ExportError):
            if (
                takes_any_batch(training := self.run(True, batch))
                and takes_any_batch(evaluation := self.run(False, batch))
                and first_axes(training) == first_axes(evaluation)
            ):
                return training, evaluation
        return self.run(True, None), self.run(False, None)


def refuse_own_backward(function: type, *args: Any, **kwargs: Any) -> None:
    raise ExportError(
        f"`{function.__name__}` has a backward of its own, which a description cannot hold; write "
        "it with tensor operations, such as `x + (f(x) - x).detach()`",
        current_line(),
    )


def explain(error: Exception) -> ExportError:
    line = raising_line(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        reason = "this depends on a tensor's contents, and control flow and shapes are fixed"
        return ExportError(f"{reason}; use `torch.where` or `masked_fill`", line)
    summary = str(error).strip().partition("\n")[0]
    return ExportError(f"tracing failed with {type(error).__name__}: {summary}", line)


def input_nodes(trace: Trace) -> list[Any]:
    names = trace.program.graph_signature.user_inputs
    return [node for node in trace.program.graph.nodes if node.name in names]


def batch_sizes(trace: Trace) -> list[Any]:
    """For each input, its symbolic first axis, or None."""
    sizes = [next(iter(node.meta["val"].shape), None) for node in input_nodes(trace)]
    return [s if isinstance(s, torch.SymInt) and s.node.expr.is_Symbol else None for s in sizes]


def first_axes(trace: Trace) -> list[bool]:
    return [size is not None for size in batch_sizes(trace)]


def output_rows(trace: Trace) -> dict[int, Any]:
    """The outputs' first axes that follow the batch size: by their size in the example."""
    results = [node.meta["val"] for node in trace.program.graph.output_node().args[0]]
    sizes = [result.shape[0] for result in results if result.dim()]
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
    return {size.node.hint: size for size in symbolic if size.node.hint is not None}


def takes_any_batch(trace: Trace) -> bool:
    """Whether the tracer made no assumption that some batch size would break."""
    size = next((size for size in batch_sizes(trace) if size is not None), None)
    guards = [] if size is None else [guard.expr for guard in size.node.shape_env.guards]
    return size is None or all(
        guard.xreplace(dict.fromkeys(guard.free_symbols, batch))
        for guard in guards
        for batch in PROBED_BATCHES
    )
