"""
Decides whether a difference is more than rounding.

Most results are within a tight tolerance of eager float32, and cost nothing more. For the others,
eager PyTorch shows how much rounding matters to that very result: first against float64, then
against runs whose weights and inputs are jittered. Those cross any kink or tie that lies within
rounding of the data, such as a ReLU's input of 1e-8, where mlower may rightly fall on either side.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from mlower.exporter.calling import Tensors
from mlower.exporter.verify.episode import Key, Kind, Record
from mlower.exporter.verify.sandbox import Variation

# Shares of a tensor's largest element.
TOLERANCE = {kind: 1e-3 if kind.is_of_weight else 5e-5 for kind in Kind}
FLOAT32 = torch.finfo(torch.float32)
LARGE = 1e4  # an element beyond this, such as a mask's, sets no scale for the others
NEGLIGIBLE = 1e-6  # beside the largest update of the model, or where PyTorch has exact zeros

# Each with the number of times that mlower may be as far from the plain run as it is.
WITNESSES = [
    (Variation(is_wide=True), 10),
    *((Variation(jitter=sign * seed), 3) for seed in (1, 2, 3) for sign in (1, -1)),
]


@dataclass
class Difference:
    key: Key
    size: float  # as `distance` gives it
    is_random: bool = False  # PyTorch differs from itself


def largest(tensor: torch.Tensor) -> float:
    if not (tensor.numel() and tensor.is_floating_point()):
        return 0.0
    low, high = tensor.aminmax()
    return float(torch.maximum(-low, high))


def scale_of(tensor: torch.Tensor) -> float:
    """The largest among the elements that are not large."""
    size = largest(tensor)
    return size if size < LARGE else largest(tensor.where(tensor.abs() < LARGE, 0))


def distance(got: torch.Tensor, expected: torch.Tensor, floor: float = 0.0) -> float:
    """The largest error beyond `floor`, as a share of the scale; for integers, the share wrong."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not expected.is_floating_point():
        return int((got != expected).sum()) / max(expected.numel(), 1)
    size, errors = largest(expected), got - expected
    if size < LARGE and math.isfinite(error := largest(errors)):
        return max(error - floor, 0) / max(size, FLOAT32.tiny)
    scales = expected.abs().clamp_(min=max(scale_of(expected), FLOAT32.tiny))
    shares = errors.abs_().sub_(floor).clamp_(min=0).div_(scales).nan_to_num_(math.inf, math.inf)
    return largest(shares.masked_fill_((got == expected) | (got.isnan() & expected.isnan()), 0))


def find_floors(expected: Record, start: Tensors) -> dict[Key, float]:
    """Absolute errors that say nothing: a gradient that cancels to noise, a weight's last bits."""
    update = max((largest(v) for k, v in expected.items() if k.kind is Kind.UPDATE), default=0)
    floors = {}
    for key, value in expected.items():
        floors[key] = 0 if largest(value) or key.kind is Kind.UPDATE else NEGLIGIBLE
        if key.kind.is_of_weight:
            floors[key] += 2 * FLOAT32.eps * (key.call + 1) * scale_of(start[key.name])
        if key.kind is Kind.UPDATE:
            floors[key] += NEGLIGIBLE * update
    return floors


def narrowed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask of `finfo(dtype).min` is another number in float64."""
    if (tensor.dtype, dtype) != (torch.float64, torch.float32):
        return tensor
    return tensor.where(tensor.isinf(), tensor.clamp(FLOAT32.min, FLOAT32.max)).float()


def first_difference(
    got: Record, expected: Record, start: Tensors, replay: Callable[[Variation], Record]
) -> Difference | None:
    """`start` has samples of the weights. `replay` gives no results if PyTorch rejects that run."""
    floors = find_floors(expected, start)
    errors = {
        k: distance(got[k], v, floors[k]) if k in got else math.inf for k, v in expected.items()
    }
    suspects = {key: error for key, error in errors.items() if error > TOLERANCE[key.kind]}
    if not suspects:
        return None

    def spreads(variation: Variation) -> dict[Key, float]:
        return {
            key: distance(narrowed(value, expected[key].dtype), expected[key])
            for key, value in replay(variation).items()
            if key in suspects and value.shape == expected[key].shape
        }

    # This comes first, since the other runs would take random numbers for rounding.
    for key, spread in spreads(Variation(reseeds=True)).items():
        if not key.kind.is_of_weight and spread > TOLERANCE[key.kind]:
            return Difference(key, spread, is_random=True)
    for variation, factor in WITNESSES:
        for key, spread in spreads(variation).items():
            if suspects[key] <= TOLERANCE[key.kind] + factor * spread:
                del suspects[key]
        if not suspects:
            return None
    return Difference(*next(iter(suspects.items())))
