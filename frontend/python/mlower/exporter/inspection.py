"""What can be said of a model before it is traced: what is refused, and what is warned of."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from mlower.errors import ExportError
from mlower.exporter.arguments import Arguments
from mlower.exporter.layers import depends_on_mode
from mlower.exporter.literals import computed_dtype, dtype_name
from mlower.exporter.modes import held_in_evaluation, named_modules
from mlower.exporter.source import definition_line, user_line
from mlower.exporter.tree import Place, read_tree, unregistered_modules
from mlower.exporter.variables import is_ordinary

MOST_NAMED = 4


def refuse_hooks(tables: Iterable[Mapping[int, Any] | None], reason: str) -> None:
    if hooks := [hook for table in tables for hook in (table or {}).values()]:
        raise ExportError(reason, user_line(definition_line(getattr(h, "hook", h)) for h in hooks))


def check_weight(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ExportError(f"`{name}` is lazy, and has no shape yet; run the model once first")
    if not is_ordinary(tensor):
        kinds = "sparse, quantized, on the meta device or of a tensor subclass"
        raise ExportError(f"`{name}` is {kinds}; make it an ordinary, dense tensor")
    try:
        dtype_name(computed_dtype(tensor))
    except ExportError as error:
        raise ExportError(f"`{name}`: {error.reason}") from None


def check_backward_hooks(model: nn.Module) -> None:
    cure = "use `register_hook` on a tensor, or remove the hook"
    calls = nn.modules.module
    everywhere = (calls._global_backward_hooks, calls._global_backward_pre_hooks)
    refuse_hooks(everywhere, f"all modules have a backward hook, which cannot be exported; {cure}")
    for name, module in named_modules(model).items():
        reason = f"`{name or 'the model'}` has a backward hook, which cannot be exported; {cure}"
        refuse_hooks((module._backward_hooks, module._backward_pre_hooks), reason)
    for name, parameter in model.named_parameters():
        reason = f"`{name}` has a hook after accumulation, which cannot be exported; {cure}"
        refuse_hooks([parameter._post_accumulate_grad_hooks], reason)


def check_saved_names(model: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    for name, value in model.state_dict().items():
        if torch.is_tensor(value) and name not in weights:
            reason = (
                f"`state_dict()` has `{name}`, which is no parameter or buffer of that name, so "
                "trained weights would not load back; remove what renames or adds it"
            )
            refuse_hooks((module._state_dict_hooks for module in model.modules()), reason)
            raise ExportError(reason)


def inspect_model(arguments: Arguments) -> Place:
    for name, module in named_modules(arguments.model).items():
        if isinstance(module, torch.jit.ScriptModule):
            reason = f"`{name or 'the model'}` is TorchScript, whose state cannot be followed"
            raise ExportError(f"{reason}; export the module that it was made from")
    root = read_tree(arguments.model)
    weights = root.named("parameters", "buffers")
    for name, tensor in weights.items():
        check_weight(name, tensor)
    check_saved_names(arguments.model, weights)
    if arguments.needs_gradients:
        check_backward_hooks(arguments.model)
    return root


def listed(names: Iterable[str]) -> str:
    quoted = [f"`{name}`" for name in names]
    more = f" and {len(quoted) - MOST_NAMED} more" if len(quoted) > MOST_NAMED else ""
    return ", ".join(quoted[:MOST_NAMED]) + more


def has_state(module: nn.Module) -> bool:
    """Whether it matters that PyTorch overlooks it."""
    return bool([*module.parameters(), *module.buffers()]) or any(
        map(depends_on_mode, module.modules())
    )


def model_warnings(arguments: Arguments, outside: Sequence[str]) -> list[str]:
    """`outside` names the parameters that are written, and are not the model's."""
    model, warnings = arguments.model, []
    if outside:
        warnings.append(
            f"these parameters are written, and are not the model's: {listed(outside)}. The export "
            "writes copies, which are in checkpoints and in no `state_dict`; to get them back, make "
            "their module a submodule of the model"
        )
    held = held_in_evaluation(model)
    if tops := [name for name in held if name.rpartition(".")[0] not in held]:
        warnings.append(
            f"these are in evaluation mode, and stay so while the model trains: {listed(tops)}; "
            "call `model.train()` before the export if they should not"
        )
    unregistered = unregistered_modules(model).items()
    if loose := [k for k, module in unregistered if has_state(module) and k not in arguments.lent]:
        warnings.append(
            f"these layers are in a plain list or dictionary: {listed(loose)}. The description "
            "registers them, but PyTorch's `parameters()`, `state_dict()`, `eval()` and `to()` "
            "miss them; keep them in an `nn.ModuleList` or an `nn.ModuleDict`"
        )
    return warnings
