"""Each token's experts and their weights.

Reduction order: the softmax's denominator is a `tree_sum` of each group's `tree_sum`. The picks'
weights are summed in turn, from the best down.
"""

import torch
from torch import Tensor

from ..cpu.router import pick
from ..formats import HashRouting, Routes, Routing
from .rows import sigmoid, sum_in_turn, tree_sum
from .special import exp, log, sqrt


def _scores(logits: Tensor, routing: Routing) -> Tensor:
    if routing.scoring == "sigmoid":
        return sigmoid(logits)
    if routing.scoring == "sqrtsoftplus":
        small = exp(-logits.abs())
        more = 1 + small
        tail = torch.where(more == 1, small, log(more) * (small / (more - 1)))
        return sqrt(logits.clamp(min=0) + tail)
    weights = exp(logits - logits.amax(1, keepdim=True))
    return weights / tree_sum(tree_sum(weights.unflatten(1, (routing.groups, -1)))[..., 0])


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, hashed: HashRouting | None = None
) -> Routes:
    return pick(_scores(logits, routing), bias, routing, hashed, sum_in_turn)
