"""Words a comparison of two traces."""

import math
from collections.abc import Iterator
from itertools import pairwise

from .comparison import Comparison, FirstDifference, StageError


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _weights_line(first: FirstDifference) -> str:
    if not first.weights:
        return "It reads no weights, so its arithmetic or its settings differ."
    if first.differing_weights is None:
        return f"Its weights cannot be compared: {_listed(first.weights)}."
    if first.differing_weights:
        return f"Its weights differ: {_listed(first.differing_weights)}."
    return "Its weights are equal, so its arithmetic or its settings differ."


def steepest(growth: list[StageError]) -> StageError | None:
    """Return the stage that adds most to the median error, if any adds to it."""
    steps = pairwise([StageError("", 0.0, 0.0), *growth])
    rises = [
        (now.median - before.median, now) for before, now in steps if now.median > before.median
    ]
    return max(rises, key=lambda rise: rise[0])[1] if rises else None


def _growth_lines(growth: list[StageError]) -> Iterator[str]:
    yield f"{'Relative error':<14} {'median':>9} {'largest':>9}"
    for stage, *errors in growth:
        cells = [f"{error:.1e}" if 0 < error < math.inf else f"{error:g}" for error in errors]
        yield f"{stage:<14} {cells[0]:>9} {cells[1]:>9}"
    if item := steepest(growth):
        yield f"The error grows most in: {item.stage}."


def report_lines(comparison: Comparison) -> Iterator[str]:
    if comparison.expects_rounding:
        ours, theirs = (item or "none" for item in comparison.fingerprints)
        yield f"The fingerprints are {ours} in A and {theirs} in B, so rounding may differ."
    for side, rank, operation in comparison.stray_ranks:
        yield f"In {side}, rank {rank} differs from rank 0, first in {operation}."
    first = comparison.first
    if first is None:
        extent = f"{comparison.operations} operations on {comparison.tokens} tokens"
        yield f"Nothing {'' if comparison.is_equal else 'else '}differs in {extent}."
        return
    layer = "" if first.layer is None else f", layer {first.layer}"
    token = f"token {first.position} (id {first.token_id})"
    yield f"First difference: {token}{layer}, {first.operation}"
    yield (
        f"{first.differing_values} of its {first.values} values differ, by up to "
        f"{first.largest_difference:.3g}; the relative error is {first.relative_error:.2g}."
    )
    yield _weights_line(first)
    for side in comparison.unsteady_sides:
        yield f"{side} gave other bits in a second pass: it is unsteady, or was updated meanwhile."
    if comparison.expects_rounding:
        yield ""
        yield from _growth_lines(comparison.growth)
