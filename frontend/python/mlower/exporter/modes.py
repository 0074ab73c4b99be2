"""Training and evaluation mode, and the modules that the user keeps out of training mode."""

from collections.abc import Collection

from torch import nn

from mlower.exporter.tree import unregistered_modules


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    tops = {"": model} | unregistered_modules(model)
    return {name: m for path, top in tops.items() for name, m in top.named_modules(prefix=path)}


def held_in_evaluation(model: nn.Module) -> list[str]:
    """The submodules that are in `eval()` under a root that trains. They stay so."""
    return [name for name, m in named_modules(model).items() if model.training and not m.training]


def set_mode(model: nn.Module, training: bool, held: Collection[str]) -> None:
    """
    `held` is from `held_in_evaluation`, before any change of mode. Layers in plain lists and
    dictionaries follow the model, since a description registers them.
    """
    for top in (*unregistered_modules(model).values(), model):
        top.train(training)
    modules = named_modules(model) if held else {}
    for name in held:
        modules[name].training = False
