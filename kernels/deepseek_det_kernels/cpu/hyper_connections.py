"""Hyper-connections (mHC).

Reduction order, in float32: the gates' logits are one product of `matmul`. Copies are added from
the first to the last, and the sums within Sinkhorn's balancing are `tree_sum`s.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..formats import HC_COPIES, HiddenState, HyperConnectionWeights, Mixture
from .experts import combine
from .matmul import matmul
from .norm import RmsNorm, rms_norm
from .primitives import tree_sum

JOINING_GATES = HC_COPIES * (1 + HC_COPIES)


def _sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


def _weighted(copies: Tensor, weights: Tensor) -> Tensor:
    """The sum over dimension 1."""
    return sum((copies.float() * weights).unbind(1), torch.zeros(()))


def join_copies(state: HiddenState) -> Tensor:
    values, output, gates, *_ = state
    if gates is None or output is None:
        return values
    if isinstance(output, Mixture):
        output = combine(output)
    flows = gates[:, HC_COPIES:JOINING_GATES].unflatten(1, (HC_COPIES, HC_COPIES, 1))
    total = _weighted(values[:, :, None], flows) + gates[:, :HC_COPIES, None] * output[:, None]
    return total.to(values.dtype)


def _balanced(logits: Tensor, weights: HyperConnectionWeights) -> Tensor:
    """Sinkhorn's balancing: in the flows [tokens, from, to], rows and columns sum to about 1."""
    flows = (logits - logits.amax(2, keepdim=True)).exp()
    flows = flows / tree_sum(flows) + weights.eps
    for iteration in range(weights.iterations):
        if iteration:
            flows /= tree_sum(flows).add_(weights.eps)
        flows /= tree_sum(flows.mT).add_(weights.eps).mT
    return flows


def _gates(values: Tensor, weights: HyperConnectionWeights) -> list[Tensor]:
    """The gates that read the copies, that add a block's output, and that mix the copies."""
    if weights.projection is None or weights.bias is None or weights.scales is None:
        return []
    flat = values.flatten(1).float()
    root = tree_sum(flat * flat).div_(flat.shape[1]).add_(weights.norm_eps).sqrt_()
    kinds = (torch.arange(len(weights.bias)) // HC_COPIES).clamp_(max=2)
    logits = matmul(flat, weights.projection.T) / root * weights.scales[kinds] + weights.bias
    reading = _sigmoid(logits[:, :HC_COPIES]) + weights.eps
    if len(kinds) == HC_COPIES:
        return [reading]
    adding = 2 * _sigmoid(logits[:, HC_COPIES : 2 * HC_COPIES])
    flows = _balanced(logits[:, 2 * HC_COPIES :].unflatten(1, (HC_COPIES, HC_COPIES)), weights)
    return [reading, adding, flows.flatten(1)]


def hyper_connect(
    state: HiddenState,
    weights: HyperConnectionWeights,
    *,
    gates_of: Callable[[Tensor, HyperConnectionWeights], list[Tensor]] = _gates,
    rms_norm: RmsNorm = rms_norm,
) -> tuple[Tensor, HiddenState]:
    values = join_copies(state)
    own = gates_of(values, weights)
    passed_on = own[1:] + own[:1] if weights.hands_on else own[1:]
    if not weights.hands_on:
        x = _weighted(values, own[0][..., None]).to(values.dtype)
    elif state.gates is not None:
        x = _weighted(values, state.gates[:, JOINING_GATES:, None]).to(values.dtype)
    else:
        x = values[:, 0]
    if weights.norm is not None:
        x = rms_norm(x, weights.norm, weights.norm_eps)
    gates = torch.cat(passed_on, 1) if passed_on else None
    return x, state._replace(residual=values, pending=None, gates=gates)
