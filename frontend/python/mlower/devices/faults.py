"""Turns each device fault into one diagnostic.

One missing move upsets many operations. So a report blames the placements that its edit would
mend, and an operand with a blamed placement is let through from then on, as if it had been moved.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from mlower.devices import edits, variables
from mlower.devices.diagnostics import Diagnostic, Note
from mlower.devices.modules import (
    Attribute,
    Modules,
    Owner,
    contents,
    devices_of,
    left_behind,
    owner_of,
    state_of,
)
from mlower.devices.placements import CPU, Cause, Placement, place, placement_of, tensors_in
from mlower.devices.rules import Operand, is_weight
from mlower.devices.sites import Site, frames, here, receiver_of, site_of, user_frames

HOW = {
    Cause.MADE: "",
    Cause.MOVED: ", by a move",
    Cause.LOADED: ", as it is loaded",
    Cause.BATCHED: ", as part of a batch",
}


def _label(operand: Operand, fallback: str) -> str:
    name = variables.name_of(operand.tensor, operand.placement)
    if name:
        return f"`{name}`"
    variable = variables.variable_for(operand.placement)
    return f"a tensor from `{variable.name}`" if variable else fallback


def _causes(label: str, placement: Placement) -> list[Note]:
    if not placement.site:
        return [Note(f"{label} gets {placement.device} outside the checked code", None)]
    notes = [Note(f"{label} gets {placement.device} here{HOW[placement.cause]}", placement.site)]
    source = placement.source
    if source and source.site and source.site.line != placement.site.line:
        notes.append(Note(f"that follows a tensor which gets {source.device} here", source.site))
    return notes


def _stop() -> tuple[Site | None, Site | None]:
    """Where the program would stop, and the line outside the model that led there."""
    outside = (frame for frame in user_frames() if not isinstance(receiver_of(frame), nn.Module))
    return here(), next(map(site_of, outside), None)


class Faults:
    def __init__(self, on_diagnostic: Callable[[Diagnostic], None]) -> None:
        self.on_diagnostic = on_diagnostic
        self.diagnostics: list[Diagnostic] = []
        self.modules = Modules()
        self.state_sites = WeakIdKeyDictionary()  # where each optimizer was made, or loaded
        self.is_finished = False
        self._blamed: weakref.WeakSet[Placement] = weakref.WeakSet()
        self._read_on_host = WeakIdKeyDictionary()
        self._seen: set[Hashable] = set()
        self._lock = threading.RLock()

    def add(self, diagnostic: Diagnostic) -> None:
        if not self.is_finished and self._is_first(
            diagnostic.code, diagnostic.site, diagnostic.help
        ):
            self.diagnostics.append(diagnostic)
            self.on_diagnostic(diagnostic)

    def _is_first(self, *key: Hashable) -> bool:
        with self._lock:
            is_first = key not in self._seen
            self._seen.add(key)
        return is_first

    def _conflict(self, message: str, notes: Iterable[Note], edit: str) -> None:
        self.add(Diagnostic("error", "device-conflict", message, here(), tuple(notes), edit))

    def _is_blamed(self, placement: Placement | None) -> bool:
        if not placement:
            return False
        if placement in self._blamed or (placement.site, placement.position) in self._seen:
            return True
        return self._is_blamed(placement.source)

    def _blame(self, tensor: Any, by_site: bool = True) -> None:
        """With `by_site`, also what the same line makes later, as in the next step."""
        placement = placement_of(tensor)
        if placement.on_gpu:  # its placement is shared by much that is in the right place
            placement = Placement(placement.device, placement.site, placement.cause)
            place(tensor, placement)
        elif by_site and placement.site:
            self._seen.add((placement.site, placement.position))
        self._blamed.add(placement)

    def mixed_operands(self, leader: Operand, strays: list[Operand]) -> None:
        """An operation runs on the device of `leader`, and `strays` are elsewhere."""
        strays = [stray for stray in strays if not self._is_blamed(stray.placement)]
        if not strays:
            return
        with self._lock, torch._C.DisableTorchFunction():
            if not self._is_first("stop", is_weight(strays[0].tensor), *_stop()):
                for stray in strays:
                    self._blame(stray.tensor)
                return
            owner = owner_of(strays[0].placement, leader.placement.device)
            self._report_mix(leader, strays, owner)
            # Another model that the same lines make is another fault.
            for stray in strays:
                self._blame(stray.tensor, by_site=not owner or owner.unmoved is None)

    def _report_mix(self, leader: Operand, strays: list[Operand], owner: Owner | None) -> None:
        stray, device = strays[0], leader.placement.device
        ours = _label(stray, f"`{owner.name}`" if owner else "an operand")
        theirs = _label(leader, "another operand")
        notes = _causes(ours, stray.placement)
        made = self.modules.made.get(owner.unmoved) if owner and owner.unmoved is not None else None
        if made and made.line not in [note.site.line for note in notes if note.site]:
            notes = [note for note in notes if note.site]
            notes.append(Note(f"its module is made here, and is not moved to {device}", made))
        optimizer = _optimizer_holding(stray.tensor)
        if optimizer:
            ours, theirs = "the optimizer's state", "its parameter"
            notes = _causes(ours, stray.placement)[:1]
            if (site := self.state_sites.get(optimizer)) != stray.placement.site:
                notes.append(Note("the optimizer is set up here, before the model moves", site))
            edit = "move the model first, and then make the optimizer and load its state"
            for tensor in tensors_in(optimizer.state):
                self._blame_if_on_host(tensor)
        elif owner and not stray.placement.on_gpu and (cure := self._mend_module(owner, device)):
            edit = cure
        else:
            edit = self._mend_tensors(strays, device)
        message = f"{ours} is on {stray.placement.device}, but {theirs} is on {device}"
        self._conflict(message, [*notes, *_causes(theirs, leader.placement)], edit)
        if owner and owner.attribute:
            self._warn_of(owner.attribute)

    def _blame_if_on_host(self, tensor: Any) -> None:
        if not placement_of(tensor).on_gpu:
            self._blame(tensor, by_site=False)

    def _mend_module(self, owner: Owner, device: Any) -> str | None:
        """The edit for a tensor that a module holds. It blames all that the edit would move."""
        attribute, unmoved = owner.attribute, owner.unmoved
        if attribute and (unmoved is not None or device in devices_of(attribute.holder)):
            members = [state_of(each) for each in contents(attribute.value, nn.Module)]
            for tensor in tensors_in([members, list(contents(attribute.value, torch.Tensor))]):
                self._blame(tensor)
            return edits.register(attribute)
        if unmoved is None:
            return None
        state = list(state_of(unmoved).values())
        for tensor in state:
            self._blame_if_on_host(tensor)
        spelled = variables.spell_device(device, here())
        if placement_of(state[0]).cause is Cause.MOVED:
            return f"move the module back with `.to({spelled})` before this"
        edit = edits.move_result(self.modules.made.get(unmoved), device)
        return edit or f"move the `{type(unmoved).__name__}` with `.to({spelled})`"

    def _mend_tensors(self, strays: list[Operand], device: Any) -> str:
        mends = []
        for placement in dict.fromkeys(stray.placement for stray in strays):
            variable = variables.variable_for(placement)
            for tensor in tensors_in(variable and variable.value):
                if placement_of(tensor).device != device:
                    self._blame(tensor)
            mends.append(edits.move_tensor(placement, variable, device))
        return "; ".join(dict.fromkeys(mends))

    def needs_host(self, operand: Operand, need: str) -> None:
        """A function takes a tensor only on the CPU."""
        if not operand.placement.on_gpu or operand.tensor in self._read_on_host:
            return
        self._read_on_host[operand.tensor] = True
        if self._is_first("host", here()):
            label = _label(operand, "a tensor")
            self._conflict(
                f"{label} is on {operand.placement.device}, but {need} on cpu",
                _causes(label, operand.placement),
                edits.copy_to_host(operand.tensor, operand.placement),
            )

    def pinned(self, operand: Operand) -> None:
        if operand.placement.on_gpu and self._is_first("data", operand.placement.site):
            self._conflict(
                f"a tensor is on {operand.placement.device}, but only CPU memory can be pinned",
                _causes("it", operand.placement),
                "keep the data on the CPU and move each batch, or drop `pin_memory`",
            )

    def used_in_worker(self, placement: Placement) -> None:
        if self._is_first("data", placement.site):
            self._conflict(
                f"a tensor is on {placement.device}, but a forked worker cannot use a GPU",
                _causes("it", placement),
                "keep the data on the CPU and move each batch, or set `num_workers=0`",
            )

    def old_constructor(self, operand: Operand, device: Any, cast: str) -> None:
        if not self._is_blamed(operand.placement) and self._is_first("constructor", here()):
            label = _label(operand, "the argument")
            self._conflict(
                f"{label} is on {operand.placement.device}, but this constructor needs {device}",
                _causes(label, operand.placement),
                edits.cast_instead(cast, device),
            )

    def generator(self, generator: Any, result: Operand) -> None:
        """Random numbers come from a generator on the device that receives them."""
        placement = getattr(generator, "placement", None) or Placement(CPU)
        if placement.on_gpu == result.placement.on_gpu or self._is_blamed(result.placement):
            return
        if self._is_first("generator", placement.site):
            device, site = result.placement.device, placement.site
            spelled = variables.spell_device(device, site)
            is_own = site and site.node and "Generator(" in site.spell(site.node)
            self._conflict(
                f"the generator is on {placement.device}, but its numbers are made on {device}",
                _causes("the generator", placement) + _causes("the result", result.placement),
                (is_own and edits.set_keyword(site, "device", spelled))
                or f"pass `generator=torch.Generator(device={spelled})`",
            )

    def _warn_of(self, attribute: Attribute) -> None:
        entry = self.modules.passed_over.pop((id(attribute.holder), attribute.name), None)
        if not entry or not (members := left_behind(attribute)):
            return
        move, made = entry[1], self.modules.made.get(members[0])
        site = assignment[0] if (assignment := attribute.assignment) else made
        notes = [Note(f"its holder is moved to {move.device} here", move.site)]
        if made and site and made.line != site.line:
            notes.insert(0, Note(f"a `{type(members[0]).__name__}` in it is made here", made))
        message = (
            f"`self.{attribute.name}` is a plain {type(attribute.value).__name__}, so its modules "
            "stay on cpu, and out of `parameters()` and `state_dict()`"
        )
        edit = edits.register(attribute) or ""
        self.add(Diagnostic("warning", "unregistered-module", message, site, tuple(notes), edit))

    def finish(self) -> None:
        for attribute, _ in list(self.modules.passed_over.values()):
            self._warn_of(attribute)
        self.is_finished = True


def _optimizer_holding(tensor: Any) -> Any:
    """The optimizer that is stepping, if the tensor is part of its state."""
    for optimizer in map(receiver_of, frames()):
        is_optimizer = isinstance(optimizer, torch.optim.Optimizer)
        if is_optimizer and any(each is tensor for each in tensors_in(optimizer.state)):
            return optimizer
    return None
