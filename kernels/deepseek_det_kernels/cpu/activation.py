"""The gated activation, spelled with `exp`: torch's `silu` rounds a vector's tail differently from its body."""

from torch import Tensor


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    return (gate / (1 + (-gate).exp()) * up).to(gate_up.dtype)
