"""Python values, sizes and tensors, as expressions of a description."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type

from mlower.errors import ExportError

BATCH = "batch"
DTYPES = ("float32", "float64", "int64", "int32", "uint8", "bool", "complex64")
WIDENED = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBER_TYPES = (
    ((bool, torch.SymBool), torch.bool),
    ((int, torch.SymInt), torch.int64),
    ((float, torch.SymFloat), torch.float64),
)
# For each trace with `dynamic_shapes`, by its `ShapeEnv`: the const that each symbol stands for.
SIZE_NAMES: weakref.WeakKeyDictionary[Any, dict[Any, str]] = weakref.WeakKeyDictionary()

Speller = Callable[[Any], str]


def is_from_data(symbol: Any) -> bool:
    return bool(
        symbol.is_Symbol and symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))
    )


def refuse_symbol(symbol: Any) -> str:
    raise ExportError(
        "this needs a number that depends on a tensor's contents, and cannot reach it; keep it a "
        "tensor, and use `torch.where`, `masked_fill` or `index_select`"
    )


class SizePrinter(PythonPrinter):
    """A symbol that has no name is the first axis of an input."""

    def __init__(self, names: dict[Any, str], from_data: Speller) -> None:
        super().__init__()
        self.names, self.from_data = names, from_data

    def _print_Symbol(self, symbol: Any) -> str:
        return self.from_data(symbol) if is_from_data(symbol) else self.names.get(symbol, BATCH)

    def _print_Float(self, number: Any) -> str:
        return repr(float(number))

    def _print_Not(self, negation: Any) -> str:
        return f"(not ({self._print(negation.args[0])}))"


def number_type(value: Any) -> torch.dtype | None:
    return next((dtype for kinds, dtype in NUMBER_TYPES if isinstance(value, kinds)), None)


def computed_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Weights and examples of 16 bits are computed with in float32."""
    return WIDENED.get(tensor.dtype, tensor.dtype)


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        remedy = "; compute in float32" if dtype.is_floating_point else "; use int32 or int64"
        raise ExportError(f"mlower has no type {name}{remedy}")
    return name


def size_expression(size: Any, from_data: Speller = refuse_symbol) -> int | float | str:
    """A number, or an expression of the consts. `from_data` spells the other symbols."""
    if not isinstance(size, SYMBOLIC):
        return size
    # What the tracer has since learnt of a number from data may hold in only one way of an `if`.
    expression = size.node._expr
    if not any(map(is_from_data, expression.free_symbols)):
        expression = size.node.expr
    if expression.is_Integer:
        return int(expression)
    printer = SizePrinter(SIZE_NAMES.get(size.node.shape_env, {}), from_data)
    text = str(printer.doprint(expression))
    return text.replace("torch.sym_float", "float").replace("torch._sym_sqrt", "math.sqrt")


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
