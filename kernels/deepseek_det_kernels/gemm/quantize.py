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
from .tiles import ANY

RUN = tl.constexpr(FP8_BLOCK)
LARGEST = tl.constexpr(FP8_MAX)
# (most tokens, runs to a program). A few tokens are quickest spread thin.
RUNS_PER_PROGRAM = ((256, 8), (ANY, 32))


@triton.jit
def quantized_runs(x: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The e4m3 values and the scales of x [runs, 128]."""
    x = x.to(tl.float32)
    scales = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1), 1e-10), LARGEST)
    if POWER_OF_TWO:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(
            tl.float32, bitcast=True
        )
    return tl.div_rn(x, scales[:, None]).to(tl.float8e4nv), scales


@triton.jit(do_not_specialize=["tokens"])
def _quantize_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tokens: int,
    x_row: int,
    x_share: int,
    WIDTH: tl.constexpr,
    SHARE_RUNS: tl.constexpr,
    RUNS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_briefly(PDL)
    ROW_RUNS: tl.constexpr = (WIDTH + RUN - 1) // RUN
    runs = tl.program_id(0) * RUNS + tl.arange(0, RUNS)  # counted through all rows
    rows = (runs // ROW_RUNS).to(tl.int64)[:, None]
    in_row = (runs % ROW_RUNS)[:, None]
    inner = tl.arange(0, RUN)[None, :]
    columns = in_row * RUN + inner
    live = (rows < tokens) & (columns < WIDTH)
    starts = rows * x_row + in_row // SHARE_RUNS * x_share + in_row % SHARE_RUNS * RUN
    values, scales = quantized_runs(tl.load(x_ptr + starts + inner, live, 0.0), POWER_OF_TWO)
    tl.store(values_ptr + rows * WIDTH + columns, values, mask=live)
    tl.store(scales_ptr + runs, scales, mask=runs < tokens * ROW_RUNS)


def quantize(x: Rows, power_of_two_scales: bool = False) -> tuple[Tensor, Tensor]:
    """x [tokens, width] as e4m3 values, and their scales [tokens, ceil(width / 128)].

    x may also be [tokens, shares, whole runs], with the shares anywhere in memory.
    """
    if isinstance(x, Fp8Rows):
        return x.joined().values, x.scales
    tokens = len(x)
    width = x.shape[1:].numel()
    x = x if x.stride(-1) == 1 else x.contiguous()
    values = x.new_empty(tokens, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(tokens, ceil_div(width, FP8_BLOCK), dtype=torch.float32)
    runs = next(runs for most, runs in RUNS_PER_PROGRAM if tokens <= most)
    launch(
        _quantize_kernel,
        (ceil_div(scales.numel(), runs),),
        x,
        values,
        scales,
        tokens,
        x.stride(0),
        x.stride(1) if x.dim() == 3 else 0,
        WIDTH=width,
        SHARE_RUNS=ceil_div(x.shape[-1], FP8_BLOCK),
        RUNS=runs,
        POWER_OF_TWO=power_of_two_scales,
    )
    return values, scales


def quantize_for(weight: Weight, x: Tensor) -> Rows:
    """Quantize some columns of a product's input as the product would, if they are whole runs."""
    if not isinstance(weight, Fp8Weight) or x.shape[-1] % FP8_BLOCK:
        return x
    return Fp8Rows(*quantize(x, weight.power_of_two_scales), x.dtype)
