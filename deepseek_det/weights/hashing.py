"""Hashes tensors where they lie. Transcripts store these digests, so the definition never changes.

A value's float32 bits are multiplied by an odd number for each of its indices, and all are summed
modulo 2 ** 64. So the ranks' shares add up to the whole tensor's hash, in any layout. A change to
one value always changes the hash, but it is no defence against a forger.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.context_hash import hash_terms
from deepseek_det_kernels.weight_formats import FP8_BLOCK

from ..distributed.parallel import Parallel
from .formats import HostRows, Piece, Placement
from .table import WeightTable

SLAB = 2**22  # values that are widened at a time


@lru_cache(256)
def _factors(axis: int, indices: range, device: torch.device) -> Tensor:
    terms = hash_terms(np.full(len(indices), axis), np.arange(indices.start, indices.stop))
    return torch.from_numpy(terms.view(np.int64) | 1).to(device)


def row_hashes(x: Tensor, ranges: Sequence[range]) -> Tensor:
    """Return an int64 for each row. `ranges` are the indices of the other dimensions."""
    total = x.float().contiguous().view(torch.int32).long()
    for axis, indices in reversed(list(enumerate(ranges, 1))):
        total = total.mul_(_factors(axis, indices, x.device)).sum(-1)
    return total


def _held_values(placement: Placement, rows: slice) -> Tensor:
    """Return some of a piece's rows. FP8 is widened, as another layout may hold it so."""
    piece, format, target = placement
    if isinstance(format, HostRows):  # the target is the whole table
        own = piece.ranges[0]
        return target[own.start : own.stop][rows]
    if isinstance(target, Tensor):
        return target[rows]
    blocks = slice(rows.start // target.block_rows, rows.stop // target.block_rows)
    slab = replace(target, values=target.values[rows], scales=target.scales[blocks])
    return slab.dequantized(torch.float32)


def _piece_hash(placement: Placement, device: torch.device, parallel: Parallel) -> int:
    rows, *others = placement.piece.ranges
    size = max(SLAB // int(np.prod([len(part) for part in others])), 1)
    if not isinstance(placement.target, Tensor):  # a slab has whole blocks of scales
        size = -(-size // FP8_BLOCK) * FP8_BLOCK
    total = 0
    for start in range(0, len(rows), size):
        slab = _held_values(placement, slice(start, start + size)).to(device)  # from a host table
        hashes = row_hashes(slab, others)
        total += int(hashes.mul_(_factors(0, rows[start : start + size], device)).sum())
        parallel.note_progress()
    return total


def _overlap(first: Piece, second: Piece) -> bool:
    pairs = zip(first.ranges, second.ranges, strict=True)
    return all(own.start < other.stop and other.start < own.stop for own, other in pairs)


def _held_once(placements: Iterable[Placement]) -> Iterator[Placement]:
    """Yield this rank's pieces of a tensor. A tied head repeats the embedding, and is left out."""
    taken: list[Piece] = []
    for placement in placements:
        piece = placement.piece
        if placement.target is not None and not any(_overlap(piece, other) for other in taken):
            taken.append(piece)
            yield placement


def tensor_digests(table: WeightTable, parallel: Parallel, names: Sequence[str]) -> dict[str, str]:
    """Hash each of the checkpoint's tensors that is named. Every rank makes this call."""
    own = []
    with parallel.unanimous():
        for name in names:
            for item in _held_once(table.placements[name]):
                own.append(
                    (name, str(item.piece.ranges), _piece_hash(item, table.device, parallel))
                )
    # A piece that several ranks hold counts once, unless their copies differ.
    pieces = {tuple(piece) for of_rank in parallel.exchange(own) for piece in of_rank}
    totals = dict.fromkeys(names, 0)
    for name, _, value in pieces:
        totals[name] += value
    return {name: f"{total % 2**64:016x}" for name, total in totals.items()}
