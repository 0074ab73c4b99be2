"""`dynamic_shapes`: the sizes that vary, the axes that follow them, and what a trace assumes of them."""

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from mlower.errors import ExportError, Line
from mlower.exporter.calling import Tensors, flatten, item_name, members
from mlower.exporter.literals import BATCH, SIZE_NAMES
from mlower.exporter.source import OWN_FOLDER, TORCH_FOLDER
from mlower.exporter.tree import RESERVED, is_name

PROBED_AT_EACH_END = 1024  # values of a range, shared among the sizes of one assumption
EXAMPLE = '`{"x": {1: torch.export.Dim("length", min=1, max=512)}}`'

Shape = tuple[Any, ...]


class Assumed(ExportError):
    """The trace relies on something that holds for the example's sizes, and not for all."""


@dataclass(frozen=True)
class Size:
    low: int
    high: int
    usual: int

    @property
    def traced(self) -> int:
        """The tracer takes a size of 1 for a constant."""
        return max(self.usual, 2)

    def probes(self, count: int) -> list[int]:
        values = range(self.low, self.high + 1)
        return sorted({*values[:count], *values[-count:]})


@dataclass(frozen=True)
class Axis:
    """`scale * name + offset`, which is all that PyTorch lets a `Dim` derive."""

    name: str
    scale: int = 1
    offset: int = 0

    def at(self, values: Mapping[str, Any]) -> Any:
        return self.scale * values[self.name] + self.offset

    def __str__(self) -> str:
        return str(self.at({self.name: sympy.Symbol(self.name)}))


@dataclass
class Sizes:
    ranges: dict[str, Size] = field(default_factory=dict)
    axes: dict[str, dict[int, Axis]] = field(default_factory=dict)  # by each tensor's flat name

    def __bool__(self) -> bool:
        return bool(self.ranges)

    @property
    def usual(self) -> dict[str, int]:
        return {name: size.usual for name, size in self.ranges.items()}

    @property
    def largest(self) -> dict[str, int]:
        return {name: size.high for name, size in self.ranges.items()}

    def shapes(self, examples: Tensors, values: Mapping[str, Any]) -> dict[str, Shape]:
        return {name: self.shape(name, example, values) for name, example in examples.items()}

    def shape(self, name: str, example: torch.Tensor, values: Mapping[str, Any]) -> Shape:
        axes = self.axes.get(name, {})
        return tuple(axes[i].at(values) if i in axes else n for i, n in enumerate(example.shape))

    def make_inputs(self, examples: Tensors, values: Mapping[str, Any]) -> Tensors:
        """With no contents, for the tracer."""
        shapes = self.shapes(examples, values)
        return {k: torch.empty(shapes[k], dtype=v.dtype, device="cpu") for k, v in examples.items()}

    def add_axis(self, name: str, example: torch.Tensor, index: Any, dim: Any) -> None:
        if not isinstance(index, int) or not -example.dim() <= index < example.dim():
            raise ExportError(f"`dynamic_shapes` names axis {index!r} of `{name}`, which it lacks")
        kind = getattr(getattr(dim, "type", None), "name", None)  # of `Dim.AUTO` and its kin
        if dim is None or isinstance(dim, int) or kind == "STATIC":
            return
        if not hasattr(dim, "max"):
            raise ExportError(f"`dynamic_shapes` has {dim!r} for `{name}`; write {EXAMPLE}")
        index %= example.dim()
        root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda value: value)
        axis = Axis(f"{name}_{index}" if kind else root.__name__, derive(1) - derive(0), derive(0))
        if not isinstance(root.max, numbers.Integral):
            reason = f"the size `{axis.name}` has no `max`, and memory is planned for the largest"
            raise ExportError(f"{reason}; write {EXAMPLE}")
        if not is_name(axis.name) or axis.name in RESERVED - {BATCH} or axis.name[0] == "_":
            raise ExportError(f"`{axis.name}` cannot be the name of a size")
        usual, rest = divmod(example.shape[index] - axis.offset, axis.scale)
        size = Size(max(int(root.min or 0), 1), int(root.max), usual)
        found = f"axis {index} of `{name}` is {example.shape[index]} in the example"
        if rest or not size.low <= usual <= size.high:
            raise ExportError(f"{found}, and `{axis}` cannot be, from {size.low} to {size.high}")
        if self.ranges.setdefault(axis.name, size) != size:
            raise ExportError(f"{found}; give `{axis.name}` one value and one range throughout")
        self.axes.setdefault(name, {})[index] = axis

    def add(self, name: str, example: Any, given: Any) -> None:
        """`given` has the structure of the example, with the axes in place of each tensor."""
        inner, wanted = members(example), members(given)
        if given is None or not flatten({name: example}):
            return
        if wanted is None or (inner is not None and not wanted.keys() <= inner.keys()):
            raise ExportError(f"`dynamic_shapes` does not fit `{name}`; write {EXAMPLE}")
        for key, item in wanted.items():
            if inner is None:
                self.add_axis(name, example, key, item)
            else:
                self.add(item_name(name, key), inner[key], item)

    def rulers(self) -> Tensors:
        """A tensor as long as each size, from which the tracer makes its symbol."""
        return {name: torch.empty(size.traced, device="cpu") for name, size in self.ranges.items()}

    def check_assumptions(self, symbols: Mapping[str, torch.SymInt]) -> None:
        """Refuses a trace that holds for only a part of a range."""
        for shape_env in {symbol.node.shape_env for symbol in symbols.values()}:
            names = SIZE_NAMES[shape_env]
            for guard in shape_env.guards:
                line = guard_line(guard)
                if line is None and isinstance(guard.expr, sympy.Ne):
                    continue  # An operation has asked whether strides or sizes happen to agree.
                for values in self.probes({s: names[s] for s in guard.expr.free_symbols}):
                    if not guard.expr.xreplace(values):
                        named = guard.expr.xreplace({s: sympy.Symbol(names[s]) for s in values})
                        at = ", ".join(f"{names[s]}={value}" for s, value in values.items())
                        raise Assumed(
                            f"the trace holds only where `{named}`, and so not at {at}; narrow "
                            "the range in `dynamic_shapes`, or compute alike at every size",
                            line,
                        )

    def probes(self, names: Mapping[Any, str]) -> Iterator[dict[Any, Any]]:
        count = round(PROBED_AT_EACH_END ** (1 / max(len(names), 1)) / max(len(names), 1))
        for values in itertools.product(*(self.ranges[k].probes(count) for k in names.values())):
            yield dict(zip(names, map(sympy.Integer, values), strict=True))


def guard_line(guard: Any) -> Line | None:
    """Where the model's own code asked about a size; None if an operation did."""
    frame = guard.sloc.framework_loc
    file = getattr(frame, "filename", TORCH_FOLDER)
    return None if file.startswith((TORCH_FOLDER, OWN_FOLDER)) else Line(file, frame.lineno)


def name_symbols(rulers: Tensors) -> dict[str, torch.SymInt]:
    """Takes the traced rulers, and has their symbols printed by their names."""
    symbols = {name: ruler.shape[0] for name, ruler in rulers.items()}
    for name, symbol in symbols.items():
        SIZE_NAMES.setdefault(symbol.node.shape_env, {})[symbol.node.expr] = name
    return symbols


def read_sizes(given: Any, groups: Sequence[Mapping[str, Any]]) -> Sizes:
    """`groups` are examples by name: of the inputs and the targets, and then of each entry."""
    sizes, known = Sizes(), [name for group in groups for name in group]
    if isinstance(given, tuple | list) and len(given) <= len(groups[0]):
        given = dict(zip(groups[0], given, strict=False))
    if not isinstance(given, Mapping | None):
        raise ExportError(f"`dynamic_shapes` is a dictionary by input, such as {EXAMPLE}")
    for name, axes in (given or {}).items():
        if name not in known:
            raise ExportError(f"`dynamic_shapes` names `{name}`, which is none of {known}")
        for group in groups:
            if name in group:
                sizes.add(name, group[name], axes)
    if both := [name for group in groups for name in flatten(group) if name in sizes.ranges]:
        raise ExportError(f"`{both[0]}` is both a size and a tensor; rename the `Dim`")
    return sizes
