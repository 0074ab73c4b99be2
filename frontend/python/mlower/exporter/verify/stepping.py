"""
The optimizers' steps, made smooth and short on both sides, so that rounding cannot grow.

Adam divides a gradient by its own size, and so makes a whole step of one that is only rounding
error. An `eps` of 1 prevents that. All rates are scaled by one factor, which keeps their ratios and
their schedule: to a step that changes the loss only a little, or for the last one, to a long one.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from mlower.exporter.verify.episode import Call

ADAPTIVE = ("Adam", "AdamW", "RMSprop", "Adagrad")
EPS = 1.0
SHORT, LONG = 1e-3, 1e4  # how far a step moves the weights, as a share of their norm
LOSS_SHARE = 0.005  # of the loss: the most that a short step changes it, to first order


def smoothed(optimizers: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A description's `optimizers`, with the `eps` that `Stepper` uses."""

    def with_eps(settings: dict[str, Any]) -> dict[str, Any]:
        groups = {"groups": [*map(with_eps, settings["groups"])]} if "groups" in settings else {}
        return settings | {"eps": EPS} | groups

    return [with_eps(each) if each["type"] in ADAPTIVE else each for each in optimizers]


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

    def step(self, call: Call, loss: float, is_last: bool) -> None:
        """The first run of a call chooses its `rate_scale`."""
        gradients = [each.grad.to_dense() for each in self.parameters if each.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients))
        if not math.isfinite(loss + norm):
            raise FloatingPointError("the loss or a gradient is not finite")
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.clip)
        if call.rate_scale is None:
            call.rate_scale = self.choose_scale(loss, norm, is_last)
        rates = [group["lr"] for group in self.groups]
        for group, rate in zip(self.groups, rates, strict=True):
            group["lr"] = float(rate) * call.rate_scale
        for optimizer in self.optimizers:
            optimizer.step()
        for group, rate in zip(self.groups, rates, strict=True):
            group["lr"] = rate
