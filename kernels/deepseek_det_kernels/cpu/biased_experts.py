"""gpt-oss's expert matmuls, one dense product per expert.

An MXFP4 expert is widened only while it is used.
"""

from collections.abc import Callable

from torch import Tensor

from ..mxfp4_format import GATE_SLOPE, Mxfp4Weight
from .experts import Groups
from .matmul import matmul


def clamped_gate(gate_up: Tensor, limit: float) -> Tensor:
    """The activation of [rows, 2 * width], in which gate and up columns alternate."""
    gate = gate_up[:, ::2].float().clamp(max=limit)
    up = gate_up[:, 1::2].float().clamp(-limit, limit)
    return (gate / (1 + (gate * -GATE_SLOPE).exp()) * (up + 1)).to(gate_up.dtype)


def biased_expert_linear(
    x: Tensor,
    weight: Tensor | Mxfp4Weight,
    bias: Tensor,
    groups: Groups,
    limit: float | None = None,
    product: Callable[[Tensor, Tensor, Tensor], Tensor] = matmul,
) -> Tensor:
    out = x.new_empty(sum(map(len, groups)), weight.shape[1])
    for expert, picks in enumerate(groups):
        if len(picks):
            matrix = (
                weight[expert].dequantized(x.dtype)
                if isinstance(weight, Mxfp4Weight)
                else weight[expert]
            )
            out[picks] = product(x[picks // (len(out) // len(x))], matrix.T, bias[expert])
    return out if limit is None else clamped_gate(out, limit)
