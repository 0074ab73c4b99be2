"""Optimizers: fused beside foreach groups, their grouping by device, and the count of steps."""

import collections
import weakref
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from mlower.devices import edits
from mlower.devices.diagnostics import Diagnostic, Note
from mlower.devices.faults import Faults
from mlower.devices.patches import Patches
from mlower.devices.placements import is_tracked, placement_of
from mlower.devices.sites import Site, here, receiver_of, site_of, user_frames

MIXED = "mixed-optimizer-groups"


class Group(NamedTuple):
    optimizer: Any
    number: int
    site: Site | None

    @property
    def options(self) -> Any:
        return self.optimizer.param_groups[self.number]

    def __str__(self) -> str:
        name = f"`{type(self.optimizer).__name__}`"
        return f"group {self.number} of {name}" if len(self.optimizer.param_groups) > 1 else name


class Optimizers:
    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self.sites = WeakIdKeyDictionary()  # of each optimizer's groups
        self.in_use: list[weakref.ref[Any]] = []

    def install(self, patches: Patches) -> None:
        @patches.wrap(Optimizer, "add_param_group")
        def add_group(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            outside = (frame for frame in user_frames() if receiver_of(frame) is not optimizer)
            site, index = next(map(site_of, outside), None), len(optimizer.param_groups) - 1
            self.sites.setdefault(optimizer, {})[index] = site
            self.faults.state_sites.setdefault(optimizer, site)
            self._check_flags(Group(optimizer, index, site))

        @patches.wrap(Optimizer, "load_state_dict")
        def load_state(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self.faults.state_sites[optimizer] = here()

        patches.wrap(torch._C, "_group_tensors_by_device_and_dtype")(_group_by_device)
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self.faults.modules.forget_those_moved_by_hand()
        # An optimizer over the same parameters takes the place of the earlier one.
        own = _parameters(optimizer)
        others = [each for ref in self.in_use if (each := ref()) and not own & _parameters(each)]
        self.in_use = [weakref.ref(each) for each in (*others, optimizer)]
        self._check_mix(
            [
                Group(each, index, self.sites.get(each, {}).get(index))
                for each in (*others, optimizer)
                for index, options in enumerate(each.param_groups)
                if "fused" in options or "foreach" in options
            ]
        )

    def _check_flags(self, group: Group) -> None:
        if group.options.get("fused") and group.options.get("foreach"):
            message = f"{group} is both fused and foreach"
            self.faults.add(
                Diagnostic("error", MIXED, message, group.site, (), "drop `foreach=True`")
            )

    def _check_mix(self, groups: list[Group]) -> None:
        fused = next((group for group in groups if group.options.get("fused")), None)
        others = [group for group in groups if not group.options.get("fused")]
        if not fused or not others or self._was_reported(groups):
            return
        first, options = others[0], others[0].options
        cause = "does not say, so PyTorch would make it foreach"
        if options.get("foreach") or options.get("fused") is False:
            cause = "is foreach" if options.get("foreach") else "is not"
        notes = [Note(f"{fused} is made fused here", fused.site)]
        notes += [Note(f"{group} is not fused either", group.site) for group in others[1:]]
        message = f"another group is fused, but {first} {cause}"
        edit = _edit(others)
        self.faults.add(Diagnostic("error", MIXED, message, first.site, tuple(notes), edit))

    def _was_reported(self, groups: list[Group]) -> bool:
        sites = {group.site for group in groups}
        return any(each.code == MIXED and each.site in sites for each in self.faults.diagnostics)


def _parameters(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _edit(unfused: list[Group]) -> str:
    group = unfused[0]
    if any("fused" not in each.options for each in unfused):
        return "drop `fused=True`, since not all of these optimizers have a fused form"
    is_plain = len(unfused) == len(group.optimizer.param_groups) == 1
    edit = edits.set_keyword(group.site, "fused", "True")
    if edit and is_plain and not group.options.get("foreach"):
        return edit
    return "say `fused=True` for every group and `foreach=True` for none, or drop `fused=True`"


def _group_by_device(original: Any, lists: Any, with_indices: bool) -> Any:
    """PyTorch's grouping would put all tensors under the CPU."""
    rows = collections.defaultdict(list)
    for row, tensor in enumerate(lists[0] if lists else ()):
        rows[placement_of(tensor).device if is_tracked(tensor) else None].append(row)
    if not rows or None in rows:
        return original(lists, with_indices)
    grouped = {}
    for device, chosen in rows.items():
        part = [[tensors[row] for row in chosen] if tensors else [] for tensors in lists]
        for (_, dtype), (tensors, indices) in original(part, with_indices).items():
            grouped[device, dtype] = tensors, [chosen[index] for index in indices]
    return grouped


class StepsTaken(BaseException):
    """Ends the program. Like `SystemExit`, it passes through `except Exception`."""


class StepLimit:
    """Stops the program when training goes on after each optimizer has taken its steps.

    What follows the last step, such as logging and evaluation, still runs.
    """

    def __init__(self, limit: int, optimizers: Optimizers) -> None:
        self.limit, self.optimizers = limit, optimizers
        self.steps = WeakIdKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))
        patches.enter_context(register_optimizer_step_post_hook(self._after_step))

        @patches.wrap(torch.nn.Module, "_call_impl")
        def call(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.steps and module.training and torch.is_grad_enabled():
                self._stop_if_done()
            return original(module, *args, **kwargs)

    def _stop_if_done(self) -> None:
        optimizers = [*self.optimizers.sites, *self.steps]
        if all(self.steps.get(each, 0) >= self.limit for each in optimizers):
            raise StepsTaken

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self.steps.get(optimizer, 0) >= self.limit:
            raise StepsTaken

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self.steps[optimizer] = self.steps.get(optimizer, 0) + 1
