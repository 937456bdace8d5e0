"""The indexers' scores.

Reduction order: q . k has one accumulator. V3.2's takes the rotary part first. Where V4's keys are
stored in FP4, it takes the even columns and then the odd ones. The heads are summed by four
threads, which each add their own in turn.
"""

from functools import partial

import torch
from torch import Tensor

from ..compressed_format import Entries, Places, Selection
from ..cpu import indexer
from ..cpu.compressed import attention
from ..formats import IndexOperands
from .rows import by_lanes, four_lane_sum, sum_in_turn
from .tensor_core import dot


def _scores(q: Tensor, weights: Tensor, k: Tensor, parts: tuple[slice, ...]) -> Tensor:
    products = torch.zeros(())
    for columns in parts:
        products = dot(q.flatten(0, 1)[:, columns], k[:, columns].T, products)
    terms = products.unflatten(0, q.shape[:2]).relu() * weights[..., None]
    return four_lane_sum(sum_in_turn(by_lanes(terms.mT))[..., 0])[..., 0]


def choose_keys(
    index: IndexOperands, table: Tensor, rows: Tensor, lengths: Tensor, width: int, chosen: Tensor
) -> None:
    rotary = index.q_rot.shape[2]
    score = partial(_scores, parts=(slice(rotary), slice(rotary, None)))
    indexer.choose_keys(index, table, rows, lengths, width, chosen, score=score)


def choose_entries(
    index_q: Tensor, weights: Tensor, entries: Entries, selection: Selection, places: Places
) -> Entries:
    is_packed = entries.index_keys is not None and entries.index_keys.rounding is not None
    parts = (slice(0, None, 2), slice(1, None, 2)) if is_packed else (slice(None),)
    score = partial(_scores, parts=parts)
    return attention.choose_entries(index_q, weights, entries, selection, places, score=score)
