"""
Gives eager PyTorch the numbers that a build with MLOWER_FIXED_RANDOM draws.

Each rule repeats one of `frontend/ops/random.torch`. Dropout keeps every element, and still scales.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mlower.exporter.draws import DRAWS

Shape = tuple[int, ...]
Given = dict[str, Any]  # an operation's arguments, by name


def integers(shape: Shape) -> torch.Tensor:
    return (torch.arange(math.prod(shape)).view(shape) + 1) * 5184443 % 2**23


def uniform(shape: Shape) -> torch.Tensor:
    return (integers(shape).double() + 0.5) / 2**23


def exponential(shape: Shape) -> torch.Tensor:
    return -(-uniform(shape)).log1p()


def between(shape: Shape, given: Given) -> torch.Tensor:
    low, high = given.get("from", 0), given.get("to", 1)
    return uniform(shape) * (high - low) + low


def normal(shape: Shape, given: Given) -> torch.Tensor:
    standard = (2 * exponential(shape)).sqrt() * (2 * math.pi * uniform(shape)).cos()
    return standard * given.get("std", 1) + given.get("mean", 0)


def whole(shape: Shape, given: Given) -> torch.Tensor:
    low = given.get("low", given.get("from", 0))
    high = given["high"] if "high" in given else given["to"]
    return integers(shape) % (high - low) + low


def bernoulli(shape: Shape, given: Given) -> torch.Tensor:
    chance = given["p" if "p" in given else "self"]
    return uniform(shape) < chance if torch.is_tensor(chance) else torch.full(shape, chance > 0)


def multinomial(shape: Shape, given: Given) -> torch.Tensor:
    weights = given["self"]
    if given["replacement"] and shape[-1] > 1:
        ends = weights.double().cumsum(-1)
        return torch.searchsorted(ends, uniform(shape) * ends[..., -1:], right=True)
    return (weights / exponential(weights.shape)).topk(shape[-1]).indices


def leaky_slopes(shape: Shape, given: Given) -> torch.Tensor:
    """RReLU, which leaves its slopes in `noise` for backward, and may have written its input."""
    x = given["result"] / given["noise"]
    slopes = between(shape, {"from": given["lower"], "to": given["upper"]})
    return x * given["noise"].copy_(torch.where(x > 0, 1, slopes))


RULES: dict[str, Callable[[Shape, Given], torch.Tensor]] = {
    **dict.fromkeys(["rand", "rand_like", "uniform"], between),
    **dict.fromkeys(["randn", "randn_like", "normal"], normal),
    **dict.fromkeys(["randint", "randint_like", "random"], whole),
    "log_normal": lambda shape, given: normal(shape, given).exp(),
    "exponential": lambda shape, given: exponential(shape) / given["lambd"],
    "randperm": lambda shape, _: integers(shape).argsort(),
    "bernoulli": bernoulli,
    "multinomial": multinomial,
    "rrelu_with_noise": leaky_slopes,
}


class FixedRandom(TorchDispatchMode):
    """A random operation runs, for its checks and its result's type, and is then overwritten."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__.rstrip("_")
        if name in DRAWS:
            with self:
                return DRAWS[name](args[0].detach())
        rule = RULES.get(name)
        if not rule:
            return result
        parameters = function._schema.arguments
        given = {each.name: each.default_value for each in parameters if each.has_default_value()}
        given |= dict(zip((each.name for each in parameters), args, strict=False)) | (kwargs or {})
        if not given.get("training", True):
            return result
        if not result.is_complex():
            return result.copy_(rule(result.shape, given | {"result": result}))
        parts = torch.view_as_real(result)
        parts.copy_(rule(parts.shape, given) * (math.sqrt(0.5) if rule is normal else 1))
        return result
