"""Calls one entry point of a library: binds its inputs, sets its sizes, and makes its outputs."""

import ctypes
import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from mlower.errors import Error
from mlower.library import Library
from mlower.ports import Port, is_tensor

FIXED_SHAPES = (
    "\nhelp: an axis varies only with an export's `dynamic_shapes`, or a description's `sizes`"
)


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names) or "nothing"


def bind(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the first names to the values that came by position."""
    if len(args) > len(names):
        raise Error(f"{len(args)} inputs were given, but the model takes {quoted(names)}")
    values = dict(zip(names, args, strict=False))
    if kwargs and not values.keys().isdisjoint(kwargs):
        raise Error(f"{quoted([k for k in kwargs if k in values])} came by position and by name")
    values.update(kwargs)
    return values


class Entry:
    def __init__(self, library: Library, listed: Mapping[str, Any]) -> None:
        self.library, self.function = library, listed["function"]
        self.inputs = [Port(each) for each in listed["inputs"]]
        self.outputs = [Port(each) for each in listed["outputs"]]
        self.names = [port.name for port in self.inputs]
        self.name_set = set(self.names)
        # Outputs whose shapes depend on the data, with the most elements that each can have.
        self.room = {each["name"]: each["room"] for each in listed["outputs"] if "room" in each}
        words = sum(1 + each.get("max_rank", 0) for each in listed["outputs"])
        self.packed_outputs = (ctypes.c_int64 * words)()
        # Those of the last call. Shapes that come again cost nothing.
        self.input_shapes: list[Any] | None = None
        self.output_shapes: list[tuple[int, ...]] = []

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name: tensors if any input is one, and otherwise arrays."""
        values = args if len(args) == len(self.names) and not kwargs else self.order(args, kwargs)
        arrays, shapes, addresses = [], [], []  # the arrays keep the addresses valid
        for array, address in map(Port.dense, self.inputs, values):
            arrays.append(array)
            shapes.append(array.shape)
            addresses.append(address)

        results, as_tensors = {}, self.function != "train_step" and any(map(is_tensor, values))
        library = self.library
        with library.lock:
            if shapes != self.input_shapes or (
                library.has_sizes and library.sized_for != self.function
            ):
                self.set_shapes(shapes)
            for port, shape in zip(self.outputs, self.output_shapes, strict=False):
                results[port.name], address = port.empty(shape, as_tensors)
                addresses.append(address)
            library.call(self.function, *addresses)
            if self.room:
                self.trim(results, as_tensors)
        return results

    def set_shapes(self, shapes: list[Any]) -> None:
        words = [word for shape in shapes for word in (len(shape), *shape)]
        packed = struct.pack(f"{len(words)}q", *words)
        self.input_shapes, self.library.sized_for = None, self.function
        try:
            self.library.call("set_shapes", self.function.encode(), packed)
        except Error as error:
            is_fixed = self.library.functions and not self.library.has_sizes
            raise Error(f"{error}{FIXED_SHAPES if is_fixed else ''}") from None
        self.output_shapes = self.read_output_shapes()
        for index, port in enumerate(self.outputs if self.room else ()):
            if port.name in self.room:
                self.output_shapes[index] = (self.room[port.name],)
        self.input_shapes = shapes

    def read_output_shapes(self) -> list[tuple[int, ...]]:
        self.library.call("output_shapes", self.function.encode(), self.packed_outputs)
        words = iter(self.packed_outputs[:])
        return [tuple(itertools.islice(words, next(words))) for _ in self.outputs]

    def trim(self, results: dict[str, Any], as_tensors: bool) -> None:
        """Copies each output out of its room, which may be far larger."""
        for port, shape in zip(self.outputs, self.read_output_shapes(), strict=True):
            if port.name in self.room:
                filled = results[port.name][: math.prod(shape)].reshape(shape)
                results[port.name] = filled.clone() if as_tensors else filled.copy()

    def order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        values = bind(self.names, args, kwargs) if args else kwargs
        if values.keys() == self.name_set:
            return [values[name] for name in self.names]
        if unknown := [name for name in values if name not in self.name_set]:
            raise Error(f"there is no input {quoted(unknown)}: this takes {quoted(self.names)}")
        missing = [name for name in self.names if name not in values]
        raise Error(f"missing {quoted(missing)}: this takes {quoted(self.names)}")
