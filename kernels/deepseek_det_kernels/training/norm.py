"""RMSNorm's backward pass.

Reduction order: a row's sums are one tree. One program adds up the weight's gradient over a run of
rows, from first to last, and torch then sums the runs. Nothing is added atomically.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, launch, power_of_two
from ..primitives import await_inputs

WIDEST = 8192  # a row must fit one program's registers
RUN = 16


@triton.jit(do_not_specialize=["rows"])
def _norm_gradient_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    run = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    weight_grad = tl.zeros((BLOCK,), tl.float32)
    for row in range(run * RUN, tl.minimum((run + 1) * RUN, rows)):
        offsets = row * WIDTH + columns
        x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        grad = tl.load(grad_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        normed = x * factor
        weight_grad += grad * normed
        weighted = grad * weight
        along = tl.sum(weighted * normed) / WIDTH
        tl.store(x_grad_ptr + offsets, (weighted - normed * along) * factor, mask=inside)
    tl.store(sums_ptr + run * WIDTH + columns, weight_grad, mask=inside)


def rms_norm_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x [..., width] and of the weight."""
    grad, x, weight = (tensor.contiguous() for tensor in (grad, x, weight))
    width = len(weight)
    rows = x.numel() // width
    x_grad = torch.empty_like(x)
    sums = x.new_empty(ceil_div(rows, RUN), width, dtype=torch.float32)
    block = power_of_two(width)
    arguments = grad, x, weight, x_grad, sums, rows, eps, width, block, RUN
    launch(_norm_gradient_kernel, (len(sums),), *arguments, num_warps=max(block // 512, 1))
    return x_grad, sums.sum(0).to(weight.dtype)
