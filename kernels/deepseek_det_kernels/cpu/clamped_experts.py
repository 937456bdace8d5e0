"""DeepSeek-V4's clamped gate, and its FP4 experts. An expert is widened only while it is used."""

import torch
from torch import Tensor

from ..mxfp4_format import Mxfp4Weight
from .activation import silu_mul
from .experts import Groups
from .matmul import matmul


def clamped_silu_mul(gate_up: Tensor, limit: float) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    clamped = torch.cat([gate.clamp(max=limit), up.clamp(-limit, limit)], -1)
    return silu_mul(clamped).to(gate_up.dtype)


def fp4_expert_linear(
    x: Tensor, weight: Mxfp4Weight, groups: Groups, limit: float | None = None
) -> Tensor:
    out = x.new_empty(sum(map(len, groups)), weight.shape[1])
    for expert, picks in enumerate(groups):
        if len(picks):
            matrix = weight[expert].dequantized(x.dtype)
            out[picks] = matmul(x[picks // (len(out) // len(x))], matrix.T)
    return out if limit is None else clamped_silu_mul(out, limit)
