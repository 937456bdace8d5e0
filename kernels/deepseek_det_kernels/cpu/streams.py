"""DeepSeek-V4's residual streams.

Reduction order, in float32: the gates' logits are one product of `matmul`. Streams are added from
the first to the last, and the sums within Sinkhorn's balancing are `tree_sum`s.
"""

import torch
from torch import Tensor

from ..compressed_format import STREAMS, StreamGate
from ..formats import Mixture, Streams
from .experts import combine
from .matmul import matmul
from .norm import rms_norm
from .primitives import tree_sum


def _sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


def _weighted(streams: Tensor, weights: Tensor) -> Tensor:
    """The sum over dimension 1."""
    return sum((streams.float() * weights).unbind(1), torch.zeros(()))


def _joined(streams: Streams) -> Tensor:
    values, gates, output, shared = streams
    if gates is None or output is None:
        return values
    if isinstance(output, Mixture):
        output = combine(*output)
    if shared is not None:
        output = output + shared
    flows = gates[:, STREAMS:].unflatten(1, (STREAMS, STREAMS, 1))
    total = _weighted(values[:, :, None], flows) + gates[:, :STREAMS, None] * output[:, None]
    return total.to(values.dtype)


def _balanced(logits: Tensor, gate: StreamGate) -> Tensor:
    """[tokens, from, to], with rows and columns that each sum to about 1."""
    flows = (logits - logits.amax(2, keepdim=True)).exp()
    flows = flows / tree_sum(flows) + gate.eps
    for iteration in range(gate.iterations):
        if iteration:
            flows /= tree_sum(flows).add_(gate.eps)
        flows /= tree_sum(flows.mT).add_(gate.eps).mT
    return flows


def read_streams(streams: Streams, gate: StreamGate) -> tuple[Tensor, Streams]:
    values = _joined(streams)
    flat = values.flatten(1).float()
    root = tree_sum(flat * flat).div_(flat.shape[1]).add_(gate.norm_eps).sqrt_()
    kinds = (torch.arange(len(gate.bias)) // STREAMS).clamp_(max=2)
    logits = matmul(flat, gate.projection.T) / root * gate.scales[kinds] + gate.bias
    reading = _sigmoid(logits[:, :STREAMS, None]) + gate.eps
    x = rms_norm(_weighted(values, reading).to(values.dtype), gate.norm, gate.norm_eps)
    if len(kinds) == STREAMS:
        return x, Streams(values)
    adding = 2 * _sigmoid(logits[:, STREAMS : 2 * STREAMS])
    flows = _balanced(logits[:, 2 * STREAMS :].unflatten(1, (STREAMS, STREAMS)), gate)
    return x, Streams(values, torch.cat([adding, flows.flatten(1)], 1))
