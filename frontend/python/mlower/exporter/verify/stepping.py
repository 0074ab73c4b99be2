"""
The optimizers' steps, made smooth and short on both sides, so that rounding cannot grow.

Adam divides a gradient by its own size, and so makes a whole step of one that is only rounding
error. An `eps` of 1 prevents that. All rates are scaled by one factor, which keeps their ratios and
their schedule: to a step that changes the loss only a little, or for the last one, to a long one.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import nn

from mlower.exporter.verify.episode import Call

ADAPTIVE = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad")
EPS = 1.0
SHORT, LONG = 1e-3, 1e4  # how far a step moves the weights, as a share of their norm
LOSS_SHARE = 0.005  # of the loss: the most that a short step changes it, to first order


def smoothed(optimizers: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A description's `optimizers`, with the `eps` that `Stepper` uses, and all of one kind."""

    def changed(settings: dict[str, Any], eps: dict[str, float]) -> dict[str, Any]:
        kept = {k: v for k, v in settings.items() if k not in ("fused", "foreach")}
        groups = [changed(group, eps) for group in settings.get("groups", ())]
        return kept | eps | ({"groups": groups} if groups else {})

    return [changed(each, {"eps": EPS} if each["type"] in ADAPTIVE else {}) for each in optimizers]


class Stepper:
    """Changes the optimizers' settings, so it belongs in a sandbox."""

    def __init__(
        self, optimizers: Sequence[Any], parameters: Sequence[torch.Tensor], clip: float | None
    ) -> None:
        self.optimizers, self.parameters, self.clip = optimizers, parameters, clip
        self.groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        # Fused Adam takes a fifth of the time, and needs tensors of this kind.
        may_fuse = all(p.dtype is torch.float32 and p.is_contiguous() for p in parameters)
        for optimizer in optimizers:
            for group in optimizer.param_groups if type(optimizer).__name__ in ADAPTIVE else ():
                group |= {"eps": EPS, "capturable": False}
                if isinstance(optimizer, torch.optim.Adam):
                    group |= {"fused": may_fuse, "foreach": False}

    def choose_scale(self, loss: float, norm: float, is_last: bool) -> float:
        """`norm` is that of the gradients, before clipping."""
        share = LONG if is_last else SHORT
        length = share * (float(nn.utils.get_total_norm(self.parameters)) or 1.0)
        if norm and not is_last:
            length = min(length, LOSS_SHARE * abs(loss) / norm)
        # At a scale of 1, no group moves by more than this, by its gradient or by its decay.
        gain = max(float(g["lr"]) for g in self.groups)
        decay = max(float(g["lr"]) * float(g.get("weight_decay", 0)) for g in self.groups)
        limits = [(length, gain * min(norm, self.clip or norm)), (share, decay)]
        return min((limit / size for limit, size in limits if size > 0), default=1.0)

    def gradient_norm(self) -> float:
        gradients = [each.grad.to_dense() for each in self.parameters if each.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients))
        if not math.isfinite(norm):
            raise FloatingPointError("a gradient is not finite")
        return norm

    @contextlib.contextmanager
    def scaled(self, scale: float) -> Iterator[None]:
        rates = [group["lr"] for group in self.groups]
        for group, rate in zip(self.groups, rates, strict=True):
            group["lr"] = float(rate) * scale
        yield
        for group, rate in zip(self.groups, rates, strict=True):
            group["lr"] = rate

    def step(self, call: Call, loss: float, is_last: bool) -> None:
        """The first run of a call chooses its `rate_scale`."""
        norm = self.gradient_norm()
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.clip)
        if call.rate_scale is None:
            call.rate_scale = self.choose_scale(loss, norm, is_last)
        with self.scaled(call.rate_scale):
            for optimizer in self.optimizers:
                optimizer.step()


@contextlib.contextmanager
def stepping_within(optimizers: Sequence[Any], call: Call) -> Iterator[None]:
    """
    Around a `train_step`, which calls the optimizers itself, and goes on from their results. So all
    its steps are short. Its first run takes none, and chooses a `rate_scale` that suits them all.
    """
    scales = []

    def step(optimizer: Any, original: Callable[[], Any], closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        stepper = Stepper([optimizer], parameters, None)
        if norm := stepper.gradient_norm():
            scales.append(stepper.choose_scale(math.inf, norm, is_last=False))
        with stepper.scaled(call.rate_scale or 0):
            original()
        return loss

    with contextlib.ExitStack() as stack:
        for each in optimizers:
            stack.enter_context(
                mock.patch.object(each, "step", functools.partial(step, each, each.step))
            )
        yield
    if call.rate_scale is None:
        call.rate_scale = min(scales, default=1.0)
