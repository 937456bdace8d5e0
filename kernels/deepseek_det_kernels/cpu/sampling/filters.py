"""Top-k, top-p and min-p, as the last token that each row keeps.

A stable sort and integer sums fix the order.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...formats import MASS_UNIT, Cutoffs, DrawSettings, Filters
from .gumbel import draw

SORTED_ROWS = 128  # at a time, to bound memory

Exp = Callable[[Tensor], Tensor]


def cutoffs(
    logits: Tensor,
    scales: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    exp: Exp = torch.exp,
) -> Cutoffs:
    """Find the last token that each row keeps: each filter keeps a head, and the shortest wins.

    All but `logits` are [rows]. A `top_k` of the vocabulary's size or more keeps everything.
    """
    # Adding zero makes -0 a tie with +0.
    ordered, ids = (logits + 0.0).sort(descending=True, stable=True)
    scaled = ordered * scales[:, None]
    relative = exp(scaled - scaled[:, :1])
    mass = (relative * MASS_UNIT).long()
    through = mass.cumsum(1)
    limit = torch.where(top_p < 1, (top_p.double() * through[:, -1]).long(), through[:, -1])
    kept = (through - mass <= limit[:, None]) & (relative >= min_p[:, None])
    last = (torch.minimum(kept.sum(1), top_k) - 1).clamp(min=0)[:, None]
    return Cutoffs(ordered.gather(1, last)[:, 0], ids.gather(1, last)[:, 0].int())


def redraw(
    logits: Tensor,
    settings: DrawSettings,
    filters: Filters,
    token_ids: Tensor,
    *,
    draw: Callable[[Tensor, DrawSettings, Cutoffs], Tensor] = draw,
    exp: Exp = torch.exp,
) -> None:
    """Turn `token_ids`, drawn without filters, into the draws with them."""
    is_filtered = (filters.top_k < logits.shape[1]) | (filters.top_p < 1) | (filters.min_p > 0)
    (filtered,) = (is_filtered & (settings.greedy == 0) & (token_ids >= 0)).nonzero(as_tuple=True)
    for start in range(0, len(filtered), SORTED_ROWS):
        rows = filtered[start : start + SORTED_ROWS]
        own = DrawSettings(*(field[rows] for field in settings))
        top_k, top_p, min_p = (limit[rows] for limit in filters)
        kept = cutoffs(logits[rows], own.scales, top_k, top_p, min_p, exp)
        token_ids[rows] = draw(logits[rows], own, kept)
