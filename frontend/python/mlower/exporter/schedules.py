"""Steps the user's schedulers through a whole run, to learn each group's settings at each step."""

import gc
import inspect
import math
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from mlower.errors import ExportError
from mlower.exporter.arguments import Arguments
from mlower.exporter.formulas import formula_for
from mlower.exporter.source import raising_line

SCHEDULED = ("lr", "momentum", "betas")
MOST_STEPS = 10_000_000


def plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def has_scheduler(optimizer: Optimizer) -> bool:
    """Most schedulers leave a key in the groups. `ReduceLROnPlateau` has to be looked for."""
    if any("initial_lr" in group for group in optimizer.param_groups):
        return True
    return any(
        issubclass(type(holder), lr_scheduler.LRScheduler)
        or (type(holder) is dict and {"optimizer", "patience", "last_epoch"} <= holder.keys())
        for holder in gc.get_referrers(optimizer)
    )


def needs_metric(scheduler: Any) -> bool:
    parameters = inspect.signature(scheduler.step).parameters.values()
    return any(
        each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
        for each in parameters
    )


def check_schedulers(arguments: Arguments) -> None:
    schedulers, steps = arguments.schedulers, arguments.total_steps
    for scheduler in schedulers or ():
        kind = type(scheduler).__name__
        if not any(getattr(scheduler, "optimizer", None) is each for each in arguments.optimizers):
            raise ExportError(f"`{kind}` is no scheduler of any of `optimizers`; add its optimizer")
        if needs_metric(scheduler):
            raise ExportError(
                f"`{kind}` needs a value at each step, such as a metric, so its rates are not "
                "known ahead; step it in a loop of your own, around `mlower.compile`"
            )
    if schedulers and not (isinstance(steps, int) and 0 < steps <= MOST_STEPS):
        raise ExportError(f"`schedulers` need `total_steps`, a number from 1 to {MOST_STEPS:,}")
    scheduled = {id(scheduler.optimizer) for scheduler in schedulers or ()}
    for optimizer in arguments.optimizers if schedulers != [] else ():
        if id(optimizer) not in scheduled and has_scheduler(optimizer):
            raise ExportError(
                f"`{type(optimizer).__name__}` has a scheduler that was not given; pass it in "
                "`schedulers` with `total_steps`, or pass `schedulers=[]` to hold the present rate"
            )


def run_schedulers(arguments: Arguments) -> Iterator[None]:
    """Yields before each step of the run."""
    for step in range(arguments.total_steps or 0):
        for scheduler in arguments.schedulers or () if step else ():
            try:
                scheduler.step()
            except Exception as error:
                summary = str(error).partition("\n")[0]
                reason = (
                    f"`{type(scheduler).__name__}` fails after {step} of `total_steps`: {summary}"
                )
                raise ExportError(reason, raising_line(error)) from None
        yield


def write_setting(name: str, values: list[Any]) -> Any:
    if isinstance(values[0], list):
        return [write_setting(name, list(column)) for column in zip(*values, strict=True)]
    if bad := [value for value in values if not (math.isfinite(value) and value >= 0)]:
        raise ExportError(
            f"the schedulers make `{name}` {bad[0]}; lower `total_steps`, or mend them"
        )
    return formula_for(values)


def scheduled_settings(arguments: Arguments) -> dict[int, dict[str, Any]]:
    """By the id of each group. This steps the real schedulers, so the caller has to undo that."""
    check_schedulers(arguments)
    optimizers = {id(each.optimizer): each.optimizer for each in arguments.schedulers or ()}
    groups = [group for optimizer in optimizers.values() for group in optimizer.param_groups]
    if not groups:
        return {}
    first = [
        {k: plain(v) for k, v in group.items() if k not in ("params", *SCHEDULED)}
        for group in groups
    ]
    histories = [
        (group, name, list[Any]()) for group in groups for name in SCHEDULED if name in group
    ]
    for _ in run_schedulers(arguments):
        for group, name, values in histories:
            values.append(plain(group[name]))
    for group, settings in zip(groups, first, strict=True):
        if changed := [name for name, value in settings.items() if plain(group[name]) != value]:
            raise ExportError(
                f"a scheduler changes `{changed[0]}`; only {', '.join(SCHEDULED)} may"
            )
    written: dict[int, dict[str, Any]] = {}
    for group, name, values in histories:
        written.setdefault(id(group), {})[name] = write_setting(name, values)
    return written
