"""The batch size: the first axis of the inputs, which the trace leaves symbolic where it can."""

from collections.abc import Mapping
from typing import Any

import torch

PROBED_BATCHES = (*range(2, 66), 256, 1024)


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


def takes_any_batch(inputs: Mapping[str, torch.Tensor]) -> bool:
    """Whether the tracer made no assumption that some batch size would break."""
    size = next((size for size in map(batch_symbol, inputs.values()) if size is not None), None)
    guards = [] if size is None else [guard.expr for guard in size.node.shape_env.guards]
    return all(
        guard.xreplace(dict.fromkeys(guard.free_symbols, batch))
        for guard in guards
        for batch in PROBED_BATCHES
    )
