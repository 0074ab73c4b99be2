"""Functions that the tracer cannot follow, or takes apart into operations that mlower lacks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree

from mlower.exporter.conversions import TORCH_CHECK, is_traced
from mlower.exporter.graph import untraced
from mlower.exporter.watching import Watcher

Handlers = dict[Any, Callable[..., Any]]
SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
MATMULS = (
    torch.sparse.mm,
    torch._C._sparse._sparse_mm,
    torch.spmm,
    torch.mm,
    Tensor.mm,
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
)


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum()


def like_ctc_loss(log_probs: Tensor, *_: Any, reduction: str = "mean", **__: Any) -> Tensor:
    return reduced(log_probs.sum((0, -1)), reduction)


def like_gaussian_loss(
    mean: Tensor, target: Tensor, var: Any, *, reduction: str = "mean", **_: Any
) -> Tensor:
    return reduced((mean - target) * (var.sum() if torch.is_tensor(var) else var), reduction)


# The description has these with PyTorch's own arguments. Each maps to what the tracer runs in its
# place, which need only give a result of the same shape and type, and a gradient if that has one.
WHOLE_CALLS: Handlers = {
    F.affine_grid: F.affine_grid,
    F.ctc_loss: like_ctc_loss,
    F.embedding_bag: F.embedding_bag,
    F.gaussian_nll_loss: like_gaussian_loss,
    F.max_unpool1d: F.max_unpool1d,
    F.max_unpool2d: F.max_unpool2d,
    F.poisson_nll_loss: F.poisson_nll_loss,
}


def call_whole(watcher: Watcher, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    parameters = inspect.signature(function).parameters
    given = {k: v for k, v in kwargs.items() if v is not parameters[k].default}
    like = WHOLE_CALLS.get(function, function)
    return watcher.as_one_call(like, f"F.{function.__name__}", *args, **given)


def interpolate(watcher: Watcher, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("antialias"):
        return call_whole(watcher, F.interpolate, *args, **kwargs)
    return F.interpolate(*args, **kwargs)


def like_logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    return input.exp().sum(dim, keepdim)


def like_cdist(x1: Tensor, x2: Tensor, *_: Any, **__: Any) -> Tensor:
    return x1 @ x2.mT


ASK_IF_EMPTY: Handlers = {
    torch.logsumexp: like_logsumexp,
    Tensor.logsumexp: like_logsumexp,
    torch.cdist: like_cdist,
}


def call_on_any_size(
    watcher: Watcher, function: Any, like: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """For a function that asks whether a tensor is empty, which data may decide."""
    tensors = filter(torch.is_tensor, (*args, *kwargs.values()))
    if not any(free_unbacked_symbols(each.shape) for each in tensors):
        return function(*args, **kwargs)
    return watcher.as_one_call(like, f"torch.{function.__name__}", *args, **kwargs)


def like_recurrent(x: Tensor, hx: Any, weights: Any, *options: Any, **_: Any) -> tuple[Tensor, ...]:
    """PyTorch's own would be traced step by step, at the length of the example."""
    state = hx if isinstance(hx, list | tuple) else [hx]
    is_bidirectional, batch_first = options[-2:]
    total = sum(each.sum() for each in (x, *state, *weights))
    # As PyTorch's, the output lies in memory with time first, which a later `view` may depend on.
    sizes = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    output = x.new_empty(*sizes, state[0].shape[-1] * (1 + is_bidirectional)) + total
    return output.transpose(0, 1) if batch_first else output, *(each + total for each in state)


def call_recurrent(watcher: Watcher, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return watcher.as_one_call(like_recurrent, f"torch.{name}", *args, **kwargs)


def stacked(data: Any, dtype: torch.dtype | None) -> Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([stacked(item, dtype) for item in data])
    return data.detach().reshape(()) if torch.is_tensor(data) else torch.tensor(data, dtype=dtype)


def from_list(function: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor([a, b])` would read the contents of `a` and `b`."""
    if isinstance(data, list | tuple) and any(map(is_traced, pytree.tree_leaves(data))):
        data = stacked(data, kwargs.get("dtype"))
    return function(data, *args, **kwargs)


def new_tensor(like: Tensor, data: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    return from_list(torch.tensor, data, dtype=dtype or like.dtype, **kwargs)


def unique(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Tells the tracer that a loop over the values has a first turn."""
    result = function(input, *args, **kwargs)
    values = result if torch.is_tensor(result) else result[0]
    if statically_known_true(input.numel() > 0):
        TORCH_CHECK(values.shape[0] >= 1)
    return result


def equal(input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


def allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


def is_sparse_matmul(function: Any, args: tuple[Any, ...]) -> bool:
    """Of a constant sparse matrix, such as a graph's edges, by a dense one."""
    if function not in MATMULS or len(args) != 2:
        return False
    left, right = args
    is_constant = left.layout in SPARSE_LAYOUTS and not (is_fake(left) or left.requires_grad)
    return is_constant and right.layout == torch.strided and left.dim() == right.dim() == 2


def sparse_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Time and memory follow the number of elements that `left` stores."""
    with untraced():
        stored = left.cpu().to_sparse_coo().coalesce()
        rows, columns = (each.clone() for each in stored.indices())
        values = stored.values()[:, None].clone()
    zeros = right.new_zeros(left.shape[0], right.shape[1])
    return zeros.index_add(0, rows, right.index_select(0, columns) * values)


def substitutes(watcher: Watcher) -> Handlers:
    handlers: Handlers = {
        F.interpolate: functools.partial(interpolate, watcher),
        torch.tensor: functools.partial(from_list, torch.tensor),
        torch.as_tensor: functools.partial(from_list, torch.as_tensor),
        Tensor.new_tensor: new_tensor,
        **dict.fromkeys((torch.equal, Tensor.equal), equal),
        **dict.fromkeys((torch.allclose, Tensor.allclose), allclose),
    }
    for function in (torch.unique, Tensor.unique):
        handlers[function] = functools.partial(unique, function)
    for function in WHOLE_CALLS:
        handlers[function] = functools.partial(call_whole, watcher, function)
    for function, like in ASK_IF_EMPTY.items():
        handlers[function] = functools.partial(call_on_any_size, watcher, function, like)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        handlers[getattr(torch, name)] = functools.partial(call_recurrent, watcher, name)
    return handlers
