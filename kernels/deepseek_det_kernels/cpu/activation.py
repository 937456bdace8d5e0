"""The gated activation, spelled with `exp`:
torch's `silu` rounds a vector's tail differently from its body.
"""

import torch
from torch import Tensor


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    gate = gate.to(torch.float32, copy=True)
    return gate.div_(gate.neg().exp_().add_(1)).mul_(up).to(gate_up.dtype)
