"""Compares two sides' traces: where they first differ, and how the error grows from there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..errors import RequestError
from .records import MOST_POSITIONS, MOST_TENSORS, Operation, Side, Trace

# Every vocabulary has these ids. They are more than one key segment holds.
DEFAULT_PROMPT = tuple((position * 7919 + 1) % 251 for position in range(300))


class FirstDifference(NamedTuple):
    """The earliest token that differs anywhere, and its first operation that does."""

    position: int
    token_id: int
    layer: int | None
    operation: str
    differing_values: int
    values: int
    largest_difference: float
    relative_error: float
    weights: list[str]  # that the operation reads
    differing_weights: list[str] | None  # None if a side cannot hash them


class StageError(NamedTuple):
    """The relative error of a stage's output, over a few tokens."""

    stage: str
    median: float
    largest: float


@dataclass(frozen=True)
class Comparison:
    fingerprints: tuple[str | None, str | None]
    tokens: int
    operations: int  # that both sides have
    first: FirstDifference | None = None
    growth: list[StageError] = field(default_factory=list)
    unsteady_sides: list[str] = field(default_factory=list)  # that two passes gave other bits
    # The side, the rank and the operation, where a rank differs from its own side's rank 0.
    stray_ranks: list[tuple[str, int, str]] = field(default_factory=list)

    @property
    def is_equal(self) -> bool:
        return self.first is None and not self.stray_ranks

    @property
    def expects_rounding(self) -> bool:
        """Whether the sides may differ without a fault."""
        return None in self.fingerprints or self.fingerprints[0] != self.fingerprints[1]


Pair = tuple[Operation, Operation]


def _pairs(first: Trace, second: Trace) -> dict[str, Pair]:
    """Pair the operations that both sides have, in order. Refuses two different models."""
    ours, theirs = ({item.key: item for item in trace.operations} for trace in (first, second))
    counts = [sum(bool(item.stage) for item in side.values()) - 2 for side in (ours, theirs)]
    if counts[0] != counts[1]:
        raise RequestError(f"these are two models: A has {counts[0]} layers, and B {counts[1]}")
    pairs = {key: (item, theirs[key]) for key, item in ours.items() if key in theirs}
    for own, other in pairs.values():
        if own.width != other.width:
            raise RequestError(
                f"these are two models: {own.name} has {own.width} values in A, "
                f"and {other.width} in B"
            )
    return pairs


def _first_differing(pairs: dict[str, Pair]) -> tuple[int, str] | None:
    """No token reads a later one, so the operation that this finds had equal inputs."""
    differs = np.stack(
        [own.token_hashes() != other.token_hashes() for own, other in pairs.values()]
    )
    if not differs.any():
        return None
    position = int(differs.any(0).argmax())
    return position, list(pairs)[int(differs[:, position].argmax())]


def _relative_errors(pair: Pair) -> np.ndarray:
    """Return |A - B| over the larger of |A| and |B|, for each kept token."""
    with np.errstate(all="ignore"):
        ours, theirs = (item.kept_values().astype(np.float64) for item in pair)
        sizes = np.maximum(np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1))
        errors = np.linalg.norm(ours - theirs, axis=1) / np.where(sizes == 0, 1, sizes)
    return np.where(np.isfinite(errors), errors, np.inf)


def _differing_weights(sides: Sequence[Side], names: list[str]) -> list[str] | None:
    differing = []
    for start in range(0, len(names), MOST_TENSORS):
        some = names[start : start + MOST_TENSORS]
        ours, theirs = (side.weight_digests(some) for side in sides)
        if not ours.keys() == theirs.keys() == set(some):
            return None
        differing += [name for name in some if ours[name] != theirs[name]]
    return differing


def _described(sides: Sequence[Side], pair: Pair, position: int, token_id: int) -> FirstDifference:
    ours, theirs = (item.kept_values()[0] for item in pair)
    differs = ours.view("<u4") != theirs.view("<u4")
    with np.errstate(all="ignore"):
        largest = np.abs(ours - theirs)[differs].max(initial=0)
    weights = list(dict.fromkeys(pair[0].weights + pair[1].weights))
    return FirstDifference(
        position=position,
        token_id=token_id,
        layer=pair[0].layer,
        operation=pair[0].name,
        differing_values=int(differs.sum()),
        values=len(ours),
        largest_difference=float(largest),
        relative_error=float(_relative_errors(pair)[0]),
        weights=weights,
        differing_weights=_differing_weights(sides, weights),
    )


def _stage_error(pair: Pair) -> StageError:
    errors = _relative_errors(pair)
    return StageError(pair[0].stage, float(np.median(errors)), float(errors.max()))


def _hashes(trace: Trace) -> list[bytes]:
    return [item.hashes for item in trace.operations]


def compare(first: Side, second: Side, input_ids: Sequence[int] = DEFAULT_PROMPT) -> Comparison:
    """Trace both sides for their hashes and, if those differ, again for a few tokens' values."""
    sides = first, second
    traces = [side.trace(input_ids) for side in sides]
    pairs = _pairs(*traces)
    fingerprints = traces[0].fingerprint, traces[1].fingerprint
    strays = [
        (name, *stray)
        for name, trace in zip("AB", traces, strict=True)
        for stray in trace.stray_ranks
    ]
    found = _first_differing(pairs)
    if found is None:
        growth = [StageError(own.stage, 0.0, 0.0) for own, _ in pairs.values() if own.stage]
        return Comparison(
            fingerprints, len(input_ids), len(pairs), growth=growth, stray_ranks=strays
        )
    position, key = found
    positions = np.unique(np.linspace(position, len(input_ids) - 1, MOST_POSITIONS, dtype=int))
    again = [side.trace(input_ids, positions.tolist(), key) for side in sides]
    pairs = _pairs(*again)
    passes = zip("AB", traces, again, strict=True)
    return Comparison(
        fingerprints=fingerprints,
        tokens=len(input_ids),
        operations=len(pairs),
        first=_described(sides, pairs[key], position, input_ids[position]),
        growth=[_stage_error(pair) for pair in pairs.values() if pair[0].stage],
        unsteady_sides=[name for name, one, two in passes if _hashes(one) != _hashes(two)],
        stray_ranks=strays,
    )
