"""Calls that reach what the examples do not: other sizes, other ways of conditions, and a cache."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mlower.errors import Line
from mlower.exporter.arguments import Arguments
from mlower.exporter.calling import Tensors
from mlower.exporter.marks import Marks
from mlower.exporter.questions import Questions
from mlower.exporter.recording import look_at
from mlower.exporter.rewriting import deciding
from mlower.exporter.sizes import Sizes
from mlower.exporter.source import current_line
from mlower.exporter.verify.eager import Eager
from mlower.exporter.verify.episode import Call
from mlower.exporter.verify.inputs import Batches, Contents
from mlower.exporter.verify.sandbox import Variation
from mlower.exporter.ways import Ways, replacing_cond

LARGEST_GROWTH = 64  # of the inputs over the examples; 2 for a large model
MOST_WAYS = 8  # calls that are added for them


def other_sizes(arguments: Arguments, is_large: bool) -> list[dict[str, int]]:
    """The least of all, the least of each alone, their neighbours, and as large as is affordable."""
    sizes = arguments.sizes
    growth = (2 if is_large else LARGEST_GROWTH) ** (1 / max(len(sizes.ranges), 1))
    ranges = sizes.ranges.items()
    found = [
        {name: size.low for name, size in ranges},
        {name: min(size.high, math.ceil(size.traced * growth)) for name, size in ranges},
    ]
    if not is_large:
        found += [sizes.usual | {name: size.low} for name, size in ranges]
        found += [{name: min(size.low + 1, size.high) for name, size in ranges}]
    return [each for i, each in enumerate(found) if each not in [sizes.usual, *found[:i]]]


def call_at(
    arguments: Arguments, batches: Batches, values: Mapping[str, int], entry: str | None = None
) -> Call:
    shapes = arguments.sizes.shapes(batches.examples, values)
    return Call(batches.make(Contents.DRAWN, shapes), entry=entry, sizes=dict(values))


def cache_calls(
    arguments: Arguments, batches: Mapping[str | None, Batches], is_large: bool
) -> list[Call]:
    """Calls of each length while they fit, a rewind, and all again for another source."""
    cache, usual = arguments.cache, arguments.sizes.usual
    assert cache
    others, calls = other_sizes(arguments, is_large), []
    for source in [usual, *others[:2]] if cache.source_varies else [usual]:
        if "encode" in batches:
            calls.append(call_at(arguments, batches["encode"], source, "encode"))
        filled = 0
        for values in [usual, *others, None, *others[:1], usual]:
            if values is None:
                filled //= 3
                calls.append(Call({"position": torch.tensor([filled])}, entry="rewind"))
                continue
            call = call_at(arguments, batches[None], values)
            if (end := filled + call.batch[cache.token_names[0]].shape[1]) <= cache.length:
                calls.append(call)
                filled = end
    own = [name for name in arguments.entries if name not in ("encode", "rewind")]
    return calls + [call_at(arguments, batches[name], usual, name) for name in own]


class WaysTaken(Ways):
    """In eager mode. A way is its line, and how the condition came out."""

    def __init__(self) -> None:
        super().__init__(Marks(), [], Questions(), Sizes(), set())
        self.taken: set[tuple[Line | None, bool]] = set()

    def decide(self, test: Any) -> bool:
        self.taken.add((current_line(), outcome := bool(test)))
        return outcome


def extremes(example: torch.Tensor) -> list[torch.Tensor]:
    """Contents that tip a condition. Integers stay within their range, as they may be indices."""
    if example.is_complex() or not example.numel():
        return [example]
    low, high = example.min(), example.max()
    ends = [torch.full_like(example, low.item()), torch.full_like(example, high.item())]
    if example.dtype == torch.bool:
        return [torch.zeros_like(example), torch.ones_like(example)]
    if example.is_floating_point():
        size = example.abs()
        return [size, -size, example * 0, example * 10, size * 10 + 1, -size * 10 - 1, *ends]
    cuts = [low + (high - low) * eighths // 8 for eighths in (4, 6, 7, 2)]
    return [
        *ends,
        *(example.clamp(max=cut) for cut in cuts),
        *(example.clamp(min=cut) for cut in cuts),
    ]


def candidates(batches: Batches, is_large: bool) -> Iterator[Tensors]:
    examples = batches.examples
    tipped = [[{name: each} for each in extremes(example)] for name, example in examples.items()]
    changes = filter(None, itertools.chain(*itertools.zip_longest(*tipped)))
    yield examples
    yield from (examples | change for change in itertools.islice(changes, 4 if is_large else 32))
    shapes = {name: each.shape for name, each in examples.items()}
    for contents in [] if is_large else [Contents.DRAWN, Contents.WIDE] * 4:
        yield batches.make(contents, shapes)


def batches_for_ways(eager: Eager, batches: Batches, is_large: bool, trains: bool) -> list[Tensors]:
    """Each takes a way that none before it does. The first, the examples, is left out."""
    arguments, ways, found = eager.arguments, WaysTaken(), list[Tensors]()
    plain, functions = Variation(), look_at(arguments).functions()
    with (
        replacing_cond(functions, ways.cond),
        eager.lent(plain),
        deciding(functions, arguments.questions.functions, ways),
    ):
        for batch in candidates(batches, is_large):
            known = set(ways.taken)
            try:
                eager.infer(Call(batch), {k: plain.converted(v) for k, v in batch.items()}, trains)
            except Exception:  # noqa: BLE001 (PyTorch rejects these contents)
                ways.taken = known
            if ways.taken != known:
                found.append(batch)
    return found[1 : 1 + MOST_WAYS]
