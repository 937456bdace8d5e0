"""Quantizes activations to FP8, with a scale for each token and run of 128 channels.

Reduction order: none matters, as the only reduction is a maximum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, launch
from ..primitives import await_briefly
from ..weight_formats import FP8_BLOCK, FP8_MAX, Fp8Rows, Fp8Weight, Rows, Weight

RUN = tl.constexpr(FP8_BLOCK)
LARGEST = tl.constexpr(FP8_MAX)
RUNS_PER_PROGRAM = 8


@triton.jit
def _quantize_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    x_row: int,
    width: int,
    RUNS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_briefly(PDL)
    row = tl.program_id(0).to(tl.int64)
    runs = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    columns = runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
    x = tl.load(x_ptr + row * x_row + columns, mask=columns < width, other=0.0).to(tl.float32)
    scales = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1), 1e-10), LARGEST)
    if POWER_OF_TWO:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(
            tl.float32, bitcast=True
        )
    tl.store(
        values_ptr + row * width + columns, tl.div_rn(x, scales[:, None]), mask=columns < width
    )
    tl.store(scales_ptr + row * tl.cdiv(width, RUN) + runs, scales, mask=runs * RUN < width)


def quantize(x: Rows, power_of_two_scales: bool = False) -> tuple[Tensor, Tensor]:
    """x [tokens, width] as e4m3 values, and their scales [tokens, ceil(width / 128)]."""
    if isinstance(x, Fp8Rows):
        return x.values, x.scales
    tokens, width = x.shape
    x = x if x.stride(1) == 1 else x.contiguous()
    values = x.new_empty(tokens, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(tokens, ceil_div(width, FP8_BLOCK), dtype=torch.float32)
    grid = (tokens, ceil_div(scales.shape[1], RUNS_PER_PROGRAM))
    launch(
        _quantize_kernel,
        grid,
        x,
        values,
        scales,
        x.stride(0),
        width,
        RUNS_PER_PROGRAM,
        power_of_two_scales,
    )
    return values, scales


def quantize_for(weight: Weight, x: Tensor) -> Rows:
    """Quantize some columns of a product's input as the product would, if they are whole runs."""
    if not isinstance(weight, Fp8Weight) or x.shape[1] % FP8_BLOCK:
        return x
    return Fp8Rows(*quantize(x, weight.power_of_two_scales), x.dtype)
