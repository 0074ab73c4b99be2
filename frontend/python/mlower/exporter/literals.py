"""Python values, sizes and tensors, as expressions of a description."""

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.printers import PythonPrinter

from mlower.errors import ExportError

BATCH = "batch"
DTYPES = ("float32", "float64", "int64", "int32", "uint8", "bool", "complex64")
WIDENED = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class SizePrinter(PythonPrinter):
    """The first axes of the inputs are the only symbols, and they are all one const."""

    def _print_Symbol(self, symbol: Any) -> str:
        return BATCH


def computed_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Weights and examples of 16 bits are computed with in float32."""
    return WIDENED.get(tensor.dtype, tensor.dtype)


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        remedy = "; compute in float32" if dtype.is_floating_point else "; use int32 or int64"
        raise ExportError(f"mlower has no type {name}{remedy}")
    return name


def size_expression(size: Any) -> int | float | str:
    """A number, or an expression of the batch size."""
    if not isinstance(size, SYMBOLIC):
        return size
    if free_unbacked_symbols(size):
        raise ExportError(
            "this number depends on a tensor's contents, and shapes are fixed; keep it a tensor, "
            "and use `torch.where`, `masked_fill` or `index_select`"
        )
    if size.node.expr.is_Integer:
        return int(size.node.expr)
    return str(SizePrinter().doprint(size.node.expr)).replace("torch.sym_float", "float")


def literal(value: Any) -> str:
    """It can stand as any operand."""
    if isinstance(value, SYMBOLIC):
        return f"({size_expression(value)})"
    if isinstance(value, float) and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "(-math.inf)"
    if isinstance(value, int | float | complex):
        return f"({value!r})" if repr(value).startswith("-") else repr(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, torch.dtype):
        return f"torch.{dtype_name(value)}"
    if value is None or isinstance(value, str | torch.memory_format):
        return repr(value)
    raise ExportError(f"a description cannot hold the value {value!r}")


def factory(name: str, dtype: torch.dtype, *arguments: str, usual: Any = torch.float32) -> str:
    keywords = [] if dtype == usual else [f"dtype={literal(dtype)}"]
    return f"torch.{name}({', '.join([*arguments, *keywords])})"


def empty_like(tensor: torch.Tensor) -> str:
    """The first value of what must come from the weights file."""
    return factory("empty", computed_dtype(tensor), literal(tensor.shape))


def numbers(array: Any) -> str:
    """NumPy prints the shortest decimal that reads back as the same float32."""
    if array.ndim:
        return f"[{', '.join(numbers(array[i, ...]) for i in range(len(array)))}]"
    is_finite_float = array.dtype.kind == "f" and math.isfinite(array)
    return str(array) if is_finite_float else literal(array.item()).strip("()")


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", computed_dtype(tensor)).resolve_conj().resolve_neg()


def pattern_literal(tensor: torch.Tensor) -> str | None:
    """A short expression for exactly these values, if they follow a common pattern."""
    tensor = plain_tensor(tensor)
    dtype, shape, flat = tensor.dtype, literal(tensor.shape), tensor.flatten()
    if not tensor.any():
        return factory("zeros", dtype, shape)
    if (tensor == 1).all():
        return factory("ones", dtype, shape)
    if (tensor == flat[0]).all():
        return factory("full", dtype, shape, numbers(flat[0].numpy()), usual=None)
    if dtype == torch.int64 and torch.equal(flat, torch.arange(len(flat))):
        return f"torch.arange({len(flat)})" + (f".view({shape})" if tensor.dim() > 1 else "")
    if tensor.dim() > 1:
        for triangle, diagonal in (("tril", 0), ("triu", 1), ("triu", 0)):
            corner = flat[-1] if diagonal == 0 else flat[tensor.shape[-1] - 1]
            if torch.equal(tensor, getattr(corner.expand(tensor.shape), triangle)(diagonal)):
                full = factory("full", dtype, shape, numbers(corner.numpy()), usual=None)
                return f"{full}.{triangle}({diagonal})"
    return None


def tensor_literal(tensor: torch.Tensor) -> str:
    dtype = computed_dtype(tensor)
    usual = dtype if dtype in (torch.float32, torch.int64, torch.bool) else None
    return pattern_literal(tensor) or factory(
        "tensor", dtype, numbers(plain_tensor(tensor).numpy()), usual=usual
    )
