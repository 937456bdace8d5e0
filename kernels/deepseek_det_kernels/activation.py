"""The gated activation of a dense MLP. It works element by element, so there is no reduction."""

import triton
import triton.language as tl
from torch import Tensor

from .formats import SWIGLU, Activation
from .launch import ceil_div, launch
from .primitives import activated, await_inputs

BLOCK = 1024


@triton.jit
def _activate_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: int,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x_ptr + 2 * row * width + columns, mask=columns < width, other=0.0)
    up = tl.load(x_ptr + (2 * row + 1) * width + columns, mask=columns < width, other=0.0)
    tl.store(out_ptr + row * width + columns, activated(gate, up, ACTIVATION), mask=columns < width)


def activate(gate_up: Tensor, activation: Activation = SWIGLU) -> Tensor:
    """The activation of gate_up [tokens, 2 * width]."""
    if activation.interleaved:
        gate_up = gate_up.unflatten(1, (-1, 2)).mT.flatten(1)
    tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    grid = (tokens, ceil_div(width, BLOCK))
    launch(_activate_kernel, grid, gate_up.contiguous(), out, width, tuple(activation), BLOCK)
    return out
