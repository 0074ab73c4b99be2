"""The batch size: the first axis of the inputs, which the trace leaves symbolic where it can."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch

from mlower.exporter.literals import SizePrinter, refuse_symbol

USUAL_BATCHES = (*range(2, 66), 256, 1024)
LARGEST_BATCH = 2**24


def example_size(size: Any) -> Any:
    """Unlike `int`, this does not tie the trace to it. None for a size that depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def batch_symbol(tensor: torch.Tensor) -> Any:
    """An input's first axis if it is symbolic, or None."""
    size = next(iter(tensor.shape), None)
    return size if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def output_rows(inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, Any]) -> dict[int, Any]:
    """The first axes that follow the batch size, by their size in the example."""
    sizes = [tensor.shape[0] for tensor in [*outputs.values(), *inputs.values()] if tensor.dim()]
    return {
        example_size(size): size
        for size in sizes
        if isinstance(size, torch.SymInt) and example_size(size) is not None
    }


def guards_of(inputs: Mapping[str, torch.Tensor]) -> list[Any]:
    """What the tracer has assumed of the batch size."""
    size = next((size for size in map(batch_symbol, inputs.values()) if size is not None), None)
    return [] if size is None else [guard.expr for guard in size.node.shape_env.guards]


def holds_for(guard: Any, batches: Iterable[int]) -> bool:
    return all(guard.xreplace(dict.fromkeys(guard.free_symbols, batch)) for batch in batches)


def takes_usual_batches(inputs: Mapping[str, torch.Tensor]) -> bool:
    return all(holds_for(guard, USUAL_BATCHES) for guard in guards_of(inputs))


def batch_limits(inputs: Mapping[str, torch.Tensor]) -> Iterator[str]:
    """The assumptions that some other batch size breaks, such as `batch < 2000`."""
    for guard in guards_of(inputs):
        near = {abs(int(n)) + offset for n in guard.atoms(sympy.Integer) for offset in (-1, 0, 1)}
        batches = [n for n in (*near, LARGEST_BATCH) if 2 <= n <= LARGEST_BATCH]
        if not holds_for(guard, batches):
            yield str(SizePrinter({}, refuse_symbol).doprint(guard))
