"""Hyper-connections with gradients: the server's kernel gives the values, and formulas the rest."""

from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det.layers.ops import pick_ops
from deepseek_det_kernels.formats import HC_COPIES, HiddenState, HyperConnectionWeights

from ..backward.gradients import exactly

SQUARE = (HC_COPIES, HC_COPIES)


def _joined(copies: Tensor, output: Tensor, gates: Tensor) -> Tensor:
    flows = gates[:, HC_COPIES:].unflatten(1, SQUARE)
    return flows.mT @ copies.float() + gates[:, :HC_COPIES, None] * output.float()[:, None]


def _balanced(logits: Tensor, weights: HyperConnectionWeights) -> Tensor:
    flows = logits.softmax(2) + weights.eps
    for iteration in range(weights.iterations):
        if iteration:
            flows = flows / (flows.sum(2, keepdim=True) + weights.eps)
        flows = flows / (flows.sum(1, keepdim=True) + weights.eps)
    return flows


def _read(
    weights: HyperConnectionWeights,
    copies: Tensor,
    projection: Tensor,
    bias: Tensor,
    scales: Tensor,
    norm: Tensor,
) -> tuple[Tensor, ...]:
    """Return a block's input and, except before the head, the gates of its output."""
    copies = copies.float()
    flat = copies.flatten(1)
    sizes = [HC_COPIES, HC_COPIES, HC_COPIES**2][: len(scales)]
    products = F.linear(F.rms_norm(flat, flat.shape[1:], eps=weights.norm_eps), projection)
    parts = zip(products.split(sizes, 1), scales, bias.split(sizes), strict=True)
    reading, *others = (product * scale + offset for product, scale, offset in parts)
    x = ((reading.sigmoid() + weights.eps)[:, None] @ copies)[:, 0]
    x = F.rms_norm(x, norm.shape, norm.float(), weights.norm_eps)
    if not others:
        return (x,)
    adding, flows = others
    flows = _balanced(flows.unflatten(1, SQUARE), weights)
    return x, torch.cat([2 * adding.sigmoid(), flows.flatten(1)], 1)


def _with_gradient(joined: Tensor, state: HiddenState) -> Tensor:
    if state.gates is None or state.pending is None:
        return state.residual
    return exactly([joined], _joined, state.residual, cast(Tensor, state.pending), state.gates)[0]


def join_copies(state: HiddenState) -> Tensor:
    with torch.no_grad():
        joined = pick_ops(state.residual.device.type, True).join_copies(state)
    return _with_gradient(joined, state)


def hyper_connect(
    state: HiddenState, weights: HyperConnectionWeights
) -> tuple[Tensor, HiddenState]:
    with torch.no_grad():
        x, after = pick_ops(state.residual.device.type, True).hyper_connect(state, weights)
    copies = _with_gradient(after.residual, state)
    learned = cast(list[Tensor], [weights.projection, weights.bias, weights.scales, weights.norm])
    results = [x] if after.gates is None else [x, after.gates]
    x, *gates = exactly(results, partial(_read, weights), copies, *learned)
    return x, after._replace(residual=copies, gates=gates[0] if gates else None)
