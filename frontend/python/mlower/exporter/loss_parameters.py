"""Lends the model what the loss or the step has of its own to train, such as a learned temperature."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import nn

from mlower.exporter.arguments import LOSS, Arguments
from mlower.exporter.snapshot import Keys, Snapshot, spell_keys
from mlower.exporter.tree import free_name, is_name, read_tree


def trained_outside(arguments: Arguments) -> set[int]:
    """The ids of the tensors that the optimizers train, and the model lacks."""
    groups = [group for each in arguments.optimizers for group in getattr(each, "param_groups", ())]
    trained = {id(p) for group in groups for p in group["params"] if p.requires_grad}
    trained -= set(map(id, arguments.model.parameters()))
    return trained and trained - {*map(id, read_tree(arguments.model).named("parameters").values())}


def reached_by_name(arguments: Arguments) -> Iterator[tuple[Keys, Any]]:
    """What the loss and the step reach, other than through an optimizer."""
    snapshot = Snapshot([arguments.loss, arguments.train_step])
    for keys, each in snapshot.objects.items():
        if "param_groups" not in keys:
            yield keys, each


def find_owners(arguments: Arguments) -> dict[str, nn.Module | nn.Parameter]:
    """The outermost modules that hold those, or else the parameters, by their variables' names."""
    owners: dict[str, nn.Module | nn.Parameter] = {}
    model, left = arguments.model, trained_outside(arguments)
    reached = list(reached_by_name(arguments)) if left else []
    modules = [
        (keys, each, {*map(id, each.parameters())})
        for keys, each in reached
        if issubclass(type(each), nn.Module) and all(part is not model for part in each.modules())
    ]
    bare = [(keys, p, {id(p)}) for keys, p in reached if issubclass(type(p), nn.Parameter)]
    for keys, owner, held in modules + bare:
        if left & held:
            left -= held
            wish = next(filter(is_name, reversed(spell_keys(keys)[1:])), LOSS)
            owners[free_name(wish, lambda name: name in owners or hasattr(model, name))] = owner
    return owners


@contextlib.contextmanager
def with_loss_parameters(arguments: Arguments) -> Iterator[Arguments]:
    """As plain attributes, which `model.parameters()` and a Sequential's forward do not see."""
    owners = find_owners(arguments)
    vars(arguments.model).update(owners)
    try:
        yield dataclasses.replace(arguments, lent=list(owners))
    finally:
        for name in owners:
            del vars(arguments.model)[name]
