"""Sparse attention's indexer.

Reduction order: q . k is one float32 product of `matmul`, and the heads are summed by `tree_sum`.
A higher score wins, then an earlier position.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..compressed_format import E4M3
from ..formats import IndexOperands
from .matmul import matmul
from .minifloats import decode, encode, hadamard
from .primitives import tree_sum

SLAB = 2**23  # products at a time

Score = Callable[[Tensor, Tensor, Tensor], Tensor]


def _rounded(rotary: Tensor, plain: Tensor) -> tuple[Tensor, ...]:
    turned = hadamard(torch.cat([rotary, plain], 2))
    kind = E4M3._replace(run=turned.shape[2])
    out = torch.where(turned.isnan(), turned, decode(*encode(turned, kind), kind, turned.dtype))
    return out.split_with_sizes([rotary.shape[2], plain.shape[2]], 2)


def round_index(index: IndexOperands, slots: Tensor) -> None:
    index.q_rot[:], index.q[:] = _rounded(index.q_rot, index.q)
    index.k_rot[slots], index.k[slots] = _rounded(index.k_rot[slots], index.k[slots])


def index_scores(q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    """The scores [tokens, keys]."""
    products = matmul(k, q.flatten(0, 1).T, out_dtype=torch.float32).unflatten(1, q.shape[:2])
    return tree_sum(products.relu_() * weights)[..., 0].T


def ranked(scores: Tensor, lengths: Tensor) -> Tensor:
    """The scores as the choice sees them: NaN is highest, and keys beyond a length are lowest."""
    scores = scores.nan_to_num(torch.inf, torch.inf, -torch.inf) + 0.0  # -0 ties with 0
    return scores.masked_fill_(torch.arange(scores.shape[1]) >= lengths[:, None], -torch.inf)


def best_positions(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort().values


def choose_keys(
    index: IndexOperands,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    width: int,
    chosen: Tensor,
    *,
    score: Score = index_scores,
) -> None:
    top_k = chosen.shape[1]
    first = min(top_k, width)
    chosen[:, :first] = table[rows, :first]
    q = torch.cat([index.q_rot, index.q], 2)
    for row in rows[lengths > top_k].unique():
        tokens = ((rows == row) & (lengths > top_k)).nonzero()[:, 0]
        slots = table[row, : int(lengths[tokens].max())]
        k = torch.cat([index.k_rot[slots, 0], index.k[slots, 0]], 1)
        for some in tokens.split(max(SLAB // (len(k) * q.shape[1]), 1)):
            scores = ranked(score(q[some], index.weights[some], k), lengths[some])
            chosen[some] = slots[best_positions(scores, top_k)]
