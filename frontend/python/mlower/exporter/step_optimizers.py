"""What stands for the optimizers while a `train_step` is traced."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.optim.lr_scheduler import LRScheduler

from mlower.errors import ExportError
from mlower.exporter.accumulation import Action
from mlower.exporter.snapshot import is_same
from mlower.exporter.source import current_line
from mlower.exporter.written_step import Gradients

SCHEDULE_OUTSIDE = "give `schedulers`, or schedule in your loop around the handle of `compile`"


def refuse_scheduler(scheduler: Any, *args: Any) -> NoReturn:
    raise ExportError(f"the step calls a scheduler; {SCHEDULE_OUTSIDE}", current_line())


class UnknownRate:
    """Stands for a learning rate, which a schedule or the caller may change after the export."""

    def refuse(self, *others: Any) -> NoReturn:
        reason = "the step reads an optimizer's `lr`, which the export would freeze"
        raise ExportError(f"{reason}; use a number, or a buffer", current_line())

    __float__ = __bool__ = __neg__ = __pow__ = __lt__ = __gt__ = __le__ = __ge__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = refuse


class UnknownState(dict[Any, Any]):
    """Stands for a parameter's state in an optimizer. The step may read only what it has put there."""

    def refuse(self, *others: Any) -> NoReturn:
        reason = "the step uses an optimizer's `state`, which a compiled optimizer keeps to itself"
        raise ExportError(f"{reason}; write the update out, with buffers", current_line())

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or self.refuse()

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]

    def __missing__(self, key: Any) -> Any:
        self.refuse()

    __len__ = __iter__ = keys = values = items = clear = refuse


class UnknownStates(UnknownState):
    def __missing__(self, parameter: Any) -> Any:
        return self.setdefault(parameter, UnknownState())


class OptimizerCalls:
    def __init__(self, gradients: Gradients, optimizer: Any, name: str | None) -> None:
        self.gradients, self.optimizer, self.name = gradients, optimizer, name
        self.settings = [dict(group) for group in optimizer.param_groups]
        self.parameters = [gradients.traced(p) for group in self.settings for p in group["params"]]

    def check_settings(self) -> None:
        for group, settings in zip(self.optimizer.param_groups, self.settings, strict=False):
            for key in self.optimizer.defaults:
                if not is_same(settings.get(key), group.get(key)):
                    reason = f"the step changes an optimizer's `{key}`; {SCHEDULE_OUTSIDE}"
                    raise ExportError(reason, current_line())

    def check_on_leaving(self, failure: Any, *details: Any) -> None:
        if not failure:
            self.check_settings()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.check_settings()
        self.gradients.are_scaled = False
        self.gradients.history.add(Action.UPDATE, self.parameters)
        if self.name:
            self.gradients.write(f"{self.name}.step()")
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.name:
            self.gradients.write(f"{self.name}.zero_grad({'' if set_to_none else 'False'})")
        self.gradients.history.add(Action.CLEAR, self.parameters)
        if set_to_none:
            self.gradients.history.set_holding(self.parameters, False)


@contextlib.contextmanager
def following_optimizers(
    gradients: Gradients, optimizers: Sequence[Any], names: Sequence[str | None]
) -> Iterator[None]:
    """An optimizer with nothing to train has no name in the description."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(gradients.following_scalers())
        stack.enter_context(mock.patch.object(LRScheduler, "step", refuse_scheduler))
        stack.enter_context(mock.patch.object(torch.nn.utils, "clip_grad_norm_", gradients.clip))
        for optimizer, name in zip(optimizers, names, strict=True):
            for group in optimizer.param_groups:
                stack.callback(group.update, dict(group))
                group["lr"] = UnknownRate()
            calls = OptimizerCalls(gradients, optimizer, name)
            members = {"step": calls.step, "zero_grad": calls.zero_grad, "state": UnknownStates()}
            for key, member in members.items():
                stack.enter_context(mock.patch.object(optimizer, key, member))
            stack.push(calls.check_on_leaving)
        yield
    gradients.history.check()
