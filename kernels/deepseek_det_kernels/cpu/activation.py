"""The gated activation, spelled with `exp`: torch's `silu` rounds a vector's tail differently."""

import torch
from torch import Tensor

from ..formats import SWIGLU, Activation


def activate(gate_up: Tensor, activation: Activation = SWIGLU) -> Tensor:
    limit, slope, up_offset, interleaved = activation
    gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if interleaved else gate_up.chunk(2, -1)
    gate = gate.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if limit:
        gate = gate.clamp(max=limit)
        up = up.float().clamp(-limit, limit)
    if up_offset:
        up = up.float() + up_offset
    return (gate / ((gate * -slope).exp() + 1) * up).to(gate_up.dtype)
