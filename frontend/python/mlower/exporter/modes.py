"""Training and evaluation mode, and the modules that the user keeps out of training mode."""

from collections.abc import Iterable

from torch import nn


def held_in_evaluation(model: nn.Module) -> list[str]:
    """The submodules that are in `eval()` under a root that trains. They stay so."""
    named = model.named_modules() if model.training else ()
    return [name for name, module in named if not module.training]


def set_mode(model: nn.Module, training: bool, held: Iterable[str]) -> None:
    """`held` is from `held_in_evaluation`, before any change of mode."""
    model.train(training)
    for name in held:
        model.get_submodule(name).training = False
