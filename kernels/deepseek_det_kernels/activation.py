"""The gated activation of a dense MLP. Element by element, so there is no reduction."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch
from .primitives import await_inputs, gated

BLOCK = 1024


@triton.jit
def _silu_mul_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, width: int, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x_ptr + 2 * row * width + columns, mask=columns < width, other=0.0)
    up = tl.load(x_ptr + (2 * row + 1) * width + columns, mask=columns < width, other=0.0)
    tl.store(out_ptr + row * width + columns, gated(gate, up), mask=columns < width)


def silu_mul(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, for gate_up [tokens, 2 * width] with the gate first."""
    tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    launch(
        _silu_mul_kernel, (tokens, ceil_div(width, BLOCK)), gate_up.contiguous(), out, width, BLOCK
    )
    return out
