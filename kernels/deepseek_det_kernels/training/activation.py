"""The backward pass of the gated activation. It sums nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import Activation
from ..launch import ceil_div, launch
from ..primitives import await_inputs

COLUMNS = 1024


@triton.jit
def _activation_gradient_kernel(
    grad_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gates = row * 2 * WIDTH + (2 * columns if INTERLEAVED else columns)
    ups = gates + (1 if INTERLEAVED else WIDTH)
    gate = tl.load(gate_up_ptr + gates, mask=inside).to(tl.float32)
    up = tl.load(gate_up_ptr + ups, mask=inside).to(tl.float32)
    gate_grad = tl.load(grad_ptr + row * WIDTH + columns, mask=inside).to(tl.float32)
    up_grad = gate_grad
    if LIMIT > 0:
        gate_grad = tl.where(gate > LIMIT, 0.0, gate_grad)
        up_grad = tl.where(tl.abs(up) > LIMIT, 0.0, up_grad)
        gate = tl.minimum(gate, LIMIT)
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    share = tl.sigmoid(SLOPE * gate)
    gate_grad *= (up + UP_OFFSET) * share * (1 + SLOPE * gate * (1 - share))
    tl.store(out_ptr + gates, gate_grad, mask=inside)
    tl.store(out_ptr + ups, up_grad * gate * share, mask=inside)


def activation_gradient(grad: Tensor, gate_up: Tensor, activation: Activation) -> Tensor:
    """Return the gradient of gate_up [rows, 2 * width]."""
    grad, gate_up = (tensor.contiguous() for tensor in (grad, gate_up))
    rows, width = grad.shape
    out = torch.empty_like(gate_up)
    arguments = grad, gate_up, out, width, *activation, COLUMNS
    launch(_activation_gradient_kernel, (rows, ceil_div(width, COLUMNS)), *arguments, num_warps=4)
    return out
