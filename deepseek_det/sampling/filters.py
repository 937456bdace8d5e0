"""Top-k, top-p and min-p, as the last token that each row keeps.

A stable sort and integer sums fix the order.
"""

import torch
from torch import Tensor

from deepseek_det_kernels.formats import MASS_UNIT, Cutoffs


def cutoffs(logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Cutoffs:
    """Find the last token that each row keeps: each filter keeps a head, and the shortest wins.

    All but `logits` are [rows]. A `top_k` of the vocabulary's size or more keeps everything.
    """
    # Adding zero makes -0 a tie with +0.
    ordered, ids = (logits + 0.0).sort(descending=True, stable=True)
    scaled = ordered * scales[:, None]
    relative = (scaled - scaled[:, :1]).exp()
    mass = (relative * MASS_UNIT).long()
    through = mass.cumsum(1)
    limit = torch.where(top_p < 1, (top_p.double() * through[:, -1]).long(), through[:, -1])
    kept = (through - mass <= limit[:, None]) & (relative >= min_p[:, None])
    last = (torch.minimum(kept.sum(1), top_k) - 1).clamp(min=0)[:, None]
    return Cutoffs(ordered.gather(1, last)[:, 0], ids.gather(1, last)[:, 0].int())
