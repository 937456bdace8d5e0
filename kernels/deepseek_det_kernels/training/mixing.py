"""The backward pass of `weights.mT @ x`, where each token mixes a few long rows into a few others.

Reduction order: one program owns a token, and goes through the columns from first to last.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, power_of_two
from ..primitives import await_inputs

COLUMN_STEP = 1024


@triton.jit
def _mixing_gradient_kernel(
    grad_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_grad_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = SHAPE[0]
    OUTPUTS: tl.constexpr = SHAPE[1]
    WIDTH: tl.constexpr = SHAPE[2]
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    inputs = tl.arange(0, TILE[0])[:, None, None]
    outputs = tl.arange(0, TILE[1])[None, :, None]
    pairs = (token * INPUTS + inputs) * OUTPUTS + outputs
    is_pair = (inputs < INPUTS) & (outputs < OUTPUTS)
    weights = tl.load(weights_ptr + pairs, mask=is_pair, other=0.0)
    weight_grad = tl.zeros(weights.shape, tl.float32)
    for first in range(0, WIDTH, TILE[2]):
        columns = first + tl.arange(0, TILE[2])[None, None, :]
        offsets = (token * INPUTS + inputs) * WIDTH + columns
        inside = (inputs < INPUTS) & (columns < WIDTH)
        x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        pointers = grad_ptr + (token * OUTPUTS + outputs) * WIDTH + columns
        grad = tl.load(pointers, mask=(outputs < OUTPUTS) & (columns < WIDTH), other=0.0)
        grad = grad.to(tl.float32)
        weight_grad += tl.sum(x * grad, 2, keep_dims=True)
        tl.store(x_grad_ptr + offsets, tl.sum(weights * grad, 1, keep_dims=True), mask=inside)
    tl.store(weight_grad_ptr + pairs, weight_grad, mask=is_pair)


def mixing_gradients(grad: Tensor, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the float32 weights [tokens, inputs, outputs], and of x."""
    grad, weights, x = (tensor.contiguous() for tensor in (grad, weights, x))
    tokens, inputs, outputs = weights.shape
    grads = torch.empty_like(weights), torch.empty_like(x)
    shape = inputs, outputs, x.shape[2]
    tile = power_of_two(inputs), power_of_two(outputs), COLUMN_STEP
    launch(_mixing_gradient_kernel, (tokens,), grad, weights, x, *grads, shape, tile, num_warps=4)
    return grads
