"""The gates of hyper-connections.

Reduction order: the logits and the squares are summed within segments of 128 hidden columns, copy
after copy, and the segments by `tree_sum`. Beside 16-bit copies, a float32 weight is the sum of two
16-bit ones, each with its own product.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats import HC_COPIES, HyperConnectionWeights
from .rows import inverse_root_mean, sigmoid, sum_in_turn, tree_sum
from .special import divide, exp
from .tensor_core import dot

SEGMENT = 128


def _by_segments(x: Tensor) -> Tensor:
    """[rows, copies, hidden] as [copies, segments, rows, SEGMENT]."""
    return pad(x, (0, -x.shape[2] % SEGMENT)).unflatten(2, (-1, SEGMENT)).movedim(0, 2)


def _normalized_products(copies: Tensor, projection: Tensor, eps: float) -> Tensor:
    x = _by_segments(copies)
    weights = _by_segments(projection.unflatten(1, (HC_COPIES, -1)))
    parts = [weights.to(x.dtype)]
    if x.dtype != torch.float32:
        parts.append((weights - parts[0]).to(x.dtype))
    products = torch.zeros(())
    for copy in range(HC_COPIES):
        for part in parts:
            products = dot(x[copy], part[copy].mT, products)
    squares = tree_sum(sum_in_turn(x.float().square().movedim(0, -1))[..., 0])
    sums = tree_sum(torch.cat([products, squares], 2).movedim(0, -1))[..., 0]
    return sums[:, :-1] * inverse_root_mean(sums[:, -1:], projection.shape[1], eps)


def _shares(rows: Tensor, eps: float) -> Tensor:
    return rows * divide(1.0, tree_sum(rows) + eps)


def _balanced(logits: Tensor, weights: HyperConnectionWeights) -> Tensor:
    flows = _shares(exp(logits - logits.amax(2, keepdim=True)), 0.0) + weights.eps
    flows = _shares(flows.mT, weights.eps).mT
    for _ in range(1, weights.iterations):
        flows = _shares(_shares(flows, weights.eps).mT, weights.eps).mT
    return flows


def gates(copies: Tensor, weights: HyperConnectionWeights) -> list[Tensor]:
    """The gates that read the copies, that add a block's output, and that mix the copies."""
    if weights.projection is None or weights.bias is None or weights.scales is None:
        return []
    scales = weights.scales[(torch.arange(len(weights.bias)) // HC_COPIES).clamp(max=2)]
    products = _normalized_products(copies, weights.projection, weights.norm_eps)
    reading, *others = (products * scales + weights.bias).split(HC_COPIES, 1)
    found = [sigmoid(reading) + weights.eps]
    if others:
        found += [2 * sigmoid(others[0]), _balanced(torch.stack(others[1:], 1), weights).flatten(1)]
    return found
