"""Replaces, for the time of a trace, the functions that no `TorchFunctionMode` sees."""

import contextlib
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._functorch import vmap
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.distributions import constraints
from torch.optim import swa_utils
from torch.utils import _pytree as pytree

from mlower.errors import ExportError
from mlower.exporter.draws import draw_dirichlet
from mlower.exporter.holders import global_names
from mlower.exporter.source import current_line, is_installed

FAKE_TOLIST = FakeTensor.tolist
MOST_MAPPED = 256  # rows of a `torch.vmap`


def tolist(tensor: Tensor) -> Any:
    """A traced tensor's own method is seen by no mode."""
    if torch.overrides.has_torch_function_unary(tensor):
        return torch.overrides.handle_torch_function(tolist, (tensor,), tensor)
    return FAKE_TOLIST(tensor) if is_fake(tensor) else tensor.tolist()


def symbolic_len(sized: Any) -> Any:
    """Python's own must give an int, which would fix the batch size."""
    return sized.shape[0] if torch.is_tensor(sized) and sized.dim() else len(sized)


def symbolic_isinstance(value: Any, kinds: Any) -> bool:
    """A traced number is also of the type that it stands for."""
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)
    return isinstance(value, kinds) or isinstance(plain, kinds)


def enter_inference_mode(context: Any) -> None:
    context.replacement = torch.set_grad_enabled(not context.mode)


def leave_inference_mode(context: Any, *exception: Any) -> None:
    context.replacement.__exit__(*exception)


def move_module(module: torch.nn.Module, convert: Any, recurse: bool = True) -> torch.nn.Module:
    """Stands for `to`, `cuda` and `float`. Devices are left to inference, so nothing changes."""
    for tensor in [*module.parameters(), *module.buffers()]:
        if convert(tensor).dtype != tensor.dtype:
            reason = "forward converts a module to another type; do that before the export"
            raise ExportError(reason, current_line())
    return module


def is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """`nn.Transformer` looks at a mask's contents, only to find a faster way to apply it."""
    return is_causal is True


def make_variable(cls: type, data: Tensor, requires_grad: bool = False, **_: Any) -> Tensor:
    """`torch.autograd.Variable`, whose own constructor the tracer does not see."""
    return data.detach().requires_grad_(requires_grad)


def formatted(value: Any, specification: str) -> str:
    """For what forward prints. No number can be read back from it."""
    return "<traced>"


def is_symmetric(constraint: Any, value: Tensor) -> Tensor:
    return torch.isclose(value, value.mT, atol=1e-6).flatten(-2).all(-1)


def is_positive_definite(constraint: Any, value: Tensor) -> Tensor:
    """Where it is not, the factorization stops the run."""
    pivots = torch.linalg.cholesky(value.detach()).diagonal(dim1=-2, dim2=-1)
    return is_symmetric(constraint, value) & (pivots > 0).all(-1)


@torch.no_grad()
def update_average(self: Any, model: torch.nn.Module) -> None:
    """`AveragedModel.update_parameters`, without its conditions on the count."""
    count, average = self.n_averaged, self.avg_fn or swa_utils.get_swa_avg_fn()
    pairs = list(zip(self.module.parameters(), model.parameters(), strict=False))
    buffers = list(zip(self.module.buffers(), model.buffers(), strict=True))
    for ours, theirs in pairs + buffers if self.use_buffers else pairs:
        if self.multi_avg_fn:
            self.multi_avg_fn([ours], [theirs], count)
        else:
            ours.copy_(average(ours, theirs, count))
        ours.copy_(torch.where(count == 0, theirs, ours))
    for ours, theirs in () if self.use_buffers else buffers:
        ours.copy_(theirs)
    count.add_(1)


def map_rows(
    function: Any,
    in_dims: Any,
    out_dims: Any,
    randomness: str,
    _: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`torch.vmap`, as a call for each row."""
    count, axes, leaves, structure = vmap._process_batched_inputs(in_dims, args, function)
    if randomness == "same" or count > MOST_MAPPED:
        reason = f"`torch.vmap` is unrolled, so it takes at most {MOST_MAPPED} rows"
        raise ExportError(
            f'{reason}, and no `randomness="same"`; compute on the whole batch', current_line()
        )
    results = []
    for row in range(count):
        rows = [x if d is None else x.select(d, row) for x, d in zip(leaves, axes, strict=True)]
        results.append(function(*pytree.tree_unflatten(rows, structure), **kwargs))
    columns = zip(*map(pytree.tree_leaves, results), strict=True)
    structure = pytree.tree_structure(results[0])
    axes = pytree._broadcast_to_and_flatten(out_dims, structure) or out_dims
    joined = [x[0] if d is None else torch.stack(x, d) for x, d in zip(columns, axes, strict=True)]
    return pytree.tree_unflatten(joined, structure)


@contextlib.contextmanager
def patched(functions: Iterable[FunctionType]) -> Iterator[None]:
    """`len` and `isinstance` are replaced in the files of these functions."""
    replacements = [
        (torch.inference_mode, "__enter__", enter_inference_mode),
        (torch.inference_mode, "__exit__", leave_inference_mode),
        (FakeTensor, "tolist", tolist),
        (torch.nn.Module, "_apply", move_module),
        (torch.nn.modules.transformer, "_detect_is_causal_mask", is_declared_causal),
        (type(torch.autograd.Variable), "__call__", make_variable),
        (FakeTensor, "__format__", formatted),
        (torch.SymFloat, "__format__", formatted),
        (type(constraints.symmetric), "check", is_symmetric),
        (type(constraints.positive_definite), "check", is_positive_definite),
        (swa_utils.AveragedModel, "update_parameters", update_average),
        (torch.distributions.Dirichlet, "rsample", draw_dirichlet),
        (torch._functorch.apis, "vmap_impl", map_rows),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        for function in functions:
            namespace = function.__globals__
            builtins: dict[str, Any] = {"len": symbolic_len}
            if not is_installed(function.__code__.co_filename):
                builtins["isinstance"] = symbolic_isinstance
            for name in (builtins.keys() & global_names(function.__code__)) - namespace.keys():
                namespace[name] = builtins[name]
                stack.callback(namespace.pop, name)
        yield
