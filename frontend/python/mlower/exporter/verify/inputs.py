"""Inputs made from the examples, with other contents and at other sizes."""

import enum
from collections.abc import Mapping, Sequence

import torch

from mlower.exporter.calling import Tensors

HUGE = 1e30  # a float beyond this is a mask's "minus infinity"


class Contents(enum.Enum):
    EXAMPLE = enum.auto()
    DRAWN = enum.auto()  # every tensor, within its example's range
    WIDE = enum.auto()  # floats, beyond their range; integers are shuffled
    GENTLE = enum.auto()  # floats, within their range; for when PyTorch rejects the others


def resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cut or repeated along each axis."""
    for axis, size in enumerate(shape):
        if size != example.shape[axis]:
            example = example.index_select(axis, torch.arange(size) % example.shape[axis])
    return example


def other_integers(example: torch.Tensor, contents: Contents, rng: torch.Generator) -> torch.Tensor:
    if contents is Contents.GENTLE:
        return example
    order = torch.randperm(example.numel(), generator=rng)
    shuffled = example.flatten()[order].view(example.shape)
    low, high = int(example.min()), int(example.max())
    if contents is Contents.WIDE or high < 0 or high >= 2**62:
        return shuffled
    # A negative one is a marker such as `ignore_index`. A mask of ones must get some zeros.
    low, high = (0, max(high, 1)) if low == high else (max(low, 0), high)
    drawn = torch.randint(low, high + 1, example.shape, generator=rng).to(example.dtype)
    return torch.where(torch.rand(example.shape, generator=rng) < 0.5, drawn, shuffled)


def other_floats(example: torch.Tensor, contents: Contents, rng: torch.Generator) -> torch.Tensor:
    low, high = float(example.min()), float(example.max())
    if not (-HUGE < low <= high < HUGE):
        return example.roll(1, 0) if example.dim() else example
    if low < high and torch.equal(example, example.round()):
        return other_integers(example, contents, rng)
    span = high - low or 1.0
    if contents is Contents.WIDE:
        return example + span / 2 * torch.randn(example.shape, generator=rng, dtype=example.dtype)
    return low + span * torch.rand(example.shape, generator=rng, dtype=example.dtype)


def other_contents(example: torch.Tensor, contents: Contents, rng: torch.Generator) -> torch.Tensor:
    if contents is Contents.EXAMPLE or example.numel() == 0:
        return example
    if example.is_complex():
        return torch.view_as_complex(other_floats(torch.view_as_real(example), contents, rng))
    return (other_floats if example.is_floating_point() else other_integers)(example, contents, rng)


class Batches:
    """The same on every export of a model, whatever the state of PyTorch's own generator."""

    def __init__(self, inputs: Tensors, targets: Tensors) -> None:
        self.examples = {
            name: each.detach().cpu().resolve_conj().contiguous()
            for name, each in (inputs | targets).items()
        }
        self.targets = set(targets)
        self.rng = torch.Generator().manual_seed(0)

    def make(self, contents: Contents, shapes: Mapping[str, Sequence[int]]) -> Tensors:
        """A tensor for each name in `shapes`. Targets stay in range, as many losses demand."""
        batch = {}
        for name, shape in shapes.items():
            stays_in_range = contents is Contents.WIDE and name in self.targets
            own = Contents.DRAWN if stays_in_range else contents
            batch[name] = other_contents(resized(self.examples[name], shape), own, self.rng)
        return batch
