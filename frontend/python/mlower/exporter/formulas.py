"""
A short expression of `step` for a list of values, such as the rates that a scheduler gives.

The list is cut into pieces, each as long as one formula fits: a constant, a line, a geometric
sequence or a polynomial. 0, 0.5, 1, 0.5, 0.25, 0.125 becomes

    0.5 * step if step < 3 else (0.5 * 0.5 ** (step - 3) if step < 5 else 0.125)

A fit is closer than float32 can tell, in which the optimizers work.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlower.errors import ExportError

RELATIVE_ERROR = 2e-8
ERROR_AT_ZERO = 1e-12  # relative to the largest value
DEGREES = (2, 4, 8, 12)
MOST_PIECES = 2000
MOST_PERIODS = 8  # that are tried
MOST_NODES = 500  # that a polynomial is fitted to; it is then checked on all


class Piece(NamedTuple):
    end: int
    formula: str


def is_close(fitted: Any, values: Any, largest: float) -> bool:
    return bool(
        np.all(np.abs(fitted - values) <= RELATIVE_ERROR * np.abs(values) + ERROR_AT_ZERO * largest)
    )


def rounded(number: float) -> float:
    """Without the noise in its last digits."""
    return float(f"{number:.15g}")


def simple_formula(values: Any, x: str, largest: float) -> str | None:
    first, last, steps = rounded(values[0]), values[-1], np.arange(len(values))
    if is_close(first, values, largest):
        return repr(first)
    slope = rounded((last - first) / steps[-1])
    if is_close(first + slope * steps, values, largest):
        return (
            f"{first} {'-' if slope < 0 else '+'} {abs(slope)} * {x}" if first else f"{slope} * {x}"
        )
    if first > 0 and last > 0:
        ratio = rounded((last / first) ** (1 / steps[-1]))
        if is_close(first * ratio**steps, values, largest):
            return f"{first} * {ratio} ** {x}"
    return None


def polynomial_formula(values: Any, x: str, largest: float) -> str | None:
    times = np.arange(len(values)) / len(values)
    nodes = np.unique(np.linspace(0, len(values) - 1, MOST_NODES).astype(int))
    weights = 1 / (RELATIVE_ERROR * np.abs(values[nodes]) + ERROR_AT_ZERO * largest)
    for degree in (degree for degree in DEGREES if degree < len(values)):
        fitted = np.polynomial.Chebyshev.fit(times[nodes], values[nodes], degree, w=weights)
        factors = fitted.convert(kind=np.polynomial.Polynomial).coef
        if is_close(np.polynomial.polynomial.polyval(times, factors), values, largest):
            terms = f"c * ({x} / {len(values)}) ** k for k, c in enumerate({factors.tolist()})"
            return f"max(sum({terms}), 0.0)"
    return None


def longest_fit(fit: Any, values: Any, x: str, largest: float) -> tuple[int, str | None]:
    """Doubles the length while a formula fits, and then bisects."""
    good, bad, formula = 0, len(values) + 1, None
    while bad - good > 1:
        length = min(max(2 * good, 3), len(values)) if bad > len(values) else (good + bad) // 2
        if found := fit(values[:length], x, largest):
            good, formula = length, found
        else:
            bad = length
    return good, formula


def cut_into_pieces(values: Any, step: str) -> list[Piece]:
    pieces: list[Piece] = []
    largest, start = float(np.abs(values).max()), 0
    while start < len(values):
        x = f"({step} - {start})" if start else step
        length, formula = longest_fit(simple_formula, values[start:], x, largest)
        # A curve fits a line for a little while. A polynomial only pays if it gets much further.
        if start + length < len(values):
            further, polynomial = longest_fit(polynomial_formula, values[start:], x, largest)
            if further > 2 * length:
                length, formula = further, polynomial
        start += length
        pieces.append(Piece(start, str(formula)))
        if len(pieces) > MOST_PIECES:
            raise ExportError(
                f"the schedule is too irregular to write out in {MOST_PIECES} pieces; export with "
                "`schedulers=[]`, and write `lr` in the description as an expression of `step`"
            )
    return pieces


def choose(pieces: Sequence[Piece], step: str) -> str:
    """A balanced tree, so that it nests only so deep."""
    if len(pieces) == 1:
        return pieces[0].formula
    middle = len(pieces) // 2
    early, late = choose(pieces[:middle], step), choose(pieces[middle:], step)
    return f"({early} if {step} < {pieces[middle - 1].end} else {late})"


def find_period(values: Any) -> int | None:
    """Of a schedule that repeats at least twice."""
    largest, half = float(np.abs(values).max()), len(values) // 2
    starts = np.flatnonzero(np.isclose(values[: half + 1], values[0], rtol=RELATIVE_ERROR, atol=0))
    # A cycle starts where the first value comes back, not where it merely lasts.
    for period in starts[1:][np.diff(starts) > 1][:MOST_PERIODS]:
        if is_close(np.resize(values[:period], len(values)), values, largest):
            return int(period)
    return None


def formula_for(sequence: Sequence[float]) -> float | str:
    """The last value holds from then on."""
    values = np.array(sequence, dtype=np.float64)
    changes = np.flatnonzero(values != values[-1])
    if not len(changes):
        return float(values[-1])
    end = int(changes[-1]) + 1
    if period := find_period(values):
        cycle = f"(step % {period})"
        pieces = [Piece(end, choose(cut_into_pieces(values[:period], cycle), cycle))]
    else:
        pieces = cut_into_pieces(values[:end], "step")
    return choose([*pieces, Piece(len(values), repr(rounded(values[-1])))], "step")[1:-1]
