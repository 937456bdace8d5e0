"""The indexers' scores.

Reduction order: q . k has one accumulator. V3.2's takes the rotary part first. Where V4's keys are
stored in FP4, it takes the even columns and then the odd ones. The heads are summed by four
threads: thread t adds heads 8 j + 2 t and 8 j + 2 t + 1 in turn.
"""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from ..compressed_format import Entries, Places, Selection
from ..cpu import indexer
from ..cpu.compressed import attention
from ..formats import IndexOperands
from .rows import four_lane_sum
from .tensor_core import dot


def _scores(q: Tensor, weights: Tensor, k: Tensor, parts: tuple[slice, ...]) -> Tensor:
    keys = [k[:, columns].T.contiguous() for columns in parts]
    lanes = torch.zeros(4, len(q), len(k))
    for head in range(q.shape[1]):
        products = None
        for columns, part in zip(parts, keys, strict=True):
            products = dot(q[:, head, columns], part, products)
        lanes[head % 8 // 2] += cast(Tensor, products).relu_().mul_(weights[:, head, None])
    return four_lane_sum(lanes.movedim(0, -1))[..., 0]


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
