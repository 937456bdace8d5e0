"""The gated activation, spelled with `exp`: torch's `silu` rounds a vector's tail differently."""

import torch
from torch import Tensor

from ..formats import SWIGLU, Activation


def gate_and_up(gate_up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """The gate in float32 and up, after any clamp and offset."""
    limit, _, up_offset, interleaved = activation
    gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if interleaved else gate_up.chunk(2, -1)
    gate = gate.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if limit:
        gate = gate.clamp(max=limit)
        up = up.float().clamp(-limit, limit)
    if up_offset:
        up = up.float() + up_offset
    return gate, up


def activate(gate_up: Tensor, activation: Activation = SWIGLU) -> Tensor:
    gate, up = gate_and_up(gate_up, activation)
    return (gate / ((gate * -activation.slope).exp() + 1) * up).to(gate_up.dtype)
