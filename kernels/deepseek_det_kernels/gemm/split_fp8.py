"""A narrow block FP8 product of a few rows, spread along K so that every processor reads weights.

Each run of 128 channels is multiplied from zero, so any program can take it. One kernel writes the
runs' products, and a second scales and adds them.

Reduction order: that of `fp8.py`, and the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import Activation
from ..launch import ceil_div, chip_of, launch
from ..primitives import activated, await_briefly, await_inputs
from ..weight_formats import FP8_BLOCK, Fp8Weight, Rows
from .quantize import RUN, quantize

COLUMNS = tl.constexpr(64)  # the tall side of `wgmma`
LANES = tl.constexpr(16)  # its other side, for the rows
RUNS_PER_PROGRAM = 4
RUNS_PER_LOAD = 64  # that the second kernel asks for at once
MOST_ROWS = 4
LEAST_DEPTH = 4096


@triton.jit(do_not_specialize=["height"])
def _run_products_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    products_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    height: int,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    OWN_RUNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = RUNS * RUN
    first = tl.program_id(0) * OWN_RUNS
    block = tl.program_id(1)
    pick = tl.program_id(2)
    if experts_ptr is not None:
        await_inputs(PDL)
        expert = tl.load(experts_ptr + pick).to(tl.int64)
        weight_ptr += expert * (WIDTH * DEPTH)
        weight_scales_ptr += expert * ((WIDTH + BLOCK_ROWS - 1) // BLOCK_ROWS * RUNS)
    inner = first * RUN + tl.arange(0, RUN)[None, :]
    columns = block * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    runs = first + tl.arange(0, OWN_RUNS)[None, :]
    weights = ()  # type: tuple
    for run in tl.static_range(OWN_RUNS):
        weights += (tl.load(weight_ptr + columns * DEPTH + inner + run * RUN),)
    weight_scales = tl.load(weight_scales_ptr + block * COLUMNS // BLOCK_ROWS * RUNS + runs)
    if experts_ptr is None:
        await_inputs(PDL)
    rows = tl.arange(0, LANES)[:, None]
    is_row = rows < height
    xs = ()  # type: tuple
    for run in tl.static_range(OWN_RUNS):
        xs += (tl.load(x_ptr + rows * DEPTH + inner + run * RUN, is_row, 0.0),)
    scales = tl.load(x_scales_ptr + rows * RUNS + runs, is_row, 0.0) * weight_scales
    outputs = pick * height + rows
    tl.store(scales_ptr + (outputs * (WIDTH // COLUMNS) + block) * RUNS + runs, scales, is_row)
    targets = products_ptr + (outputs.T * RUNS + first) * WIDTH + columns
    for run in tl.static_range(OWN_RUNS):
        tl.store(targets + run * WIDTH, tl.dot(weights[run], xs[run].T), is_row.T)


@triton.jit
def _scaled_sum(
    products_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    row = tl.program_id(1)
    products_ptr += row * (RUNS * WIDTH) + block * COLUMNS + tl.arange(0, COLUMNS)
    scales_ptr += (row * (WIDTH // COLUMNS) + block) * RUNS
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in tl.static_range(0, RUNS, AT_ONCE):
        terms = ()  # type: tuple
        for run in tl.static_range(first, min(first + AT_ONCE, RUNS)):
            terms += ((tl.load(products_ptr + run * WIDTH), tl.load(scales_ptr + run)),)
        for place in tl.static_range(len(terms)):
            total = tl.fma(terms[place][0], terms[place][1], total)
    return total


@triton.jit
def _add_runs_kernel(
    products_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    await_briefly(PDL)
    block = tl.program_id(0)
    out = _scaled_sum(products_ptr, scales_ptr, block, WIDTH, RUNS, AT_ONCE).to(dtype)
    if ACTIVATION is not None:
        up = _scaled_sum(products_ptr, scales_ptr, block + tl.num_programs(0), WIDTH, RUNS, AT_ONCE)
        out = activated(out, up.to(dtype), ACTIVATION).to(dtype)
    start = (tl.program_id(1) * tl.num_programs(0) + block) * COLUMNS
    tl.store(out_ptr + start + tl.arange(0, COLUMNS), out)


def suits_split(x: Rows, weight: Fp8Weight, out: Tensor) -> bool:
    """Whether a program for each block of columns would leave processors idle along a long K."""
    width, depth = weight.shape[-2:]
    chip = chip_of(x.device)
    matrices = len(out) // max(len(x), 1)
    return (
        chip.is_hopper
        and 0 < len(x) <= MOST_ROWS
        and 0 < matrices * width <= chip.processors * COLUMNS.value * 3 // 4
        and depth >= LEAST_DEPTH
        and depth % (RUNS_PER_PROGRAM * FP8_BLOCK) == 0
        and out.shape[1] % COLUMNS.value == weight.block_rows % COLUMNS.value == 0
        and weight.values.is_contiguous()
    )


def split_fp8_linear(
    x: Rows,
    weight: Fp8Weight,
    out: Tensor,
    experts: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """Fill the contiguous `out`. With `experts`, the weight is a stack and x is their one token.

    No kernel in flight may be writing the weight.
    """
    width, depth = weight.shape[-2:]
    runs = depth // FP8_BLOCK
    blocks = ceil_div(width, COLUMNS.value)
    products = out.new_empty(len(out), runs, width, dtype=torch.float32)
    scales = products.new_empty(len(out), blocks, runs)
    launch(
        _run_products_kernel,
        (runs // RUNS_PER_PROGRAM, blocks, len(out) // len(x)),
        *quantize(x, weight.power_of_two_scales),
        weight.values,
        weight.scales,
        experts,
        products,
        scales,
        len(x),
        WIDTH=width,
        RUNS=runs,
        OWN_RUNS=RUNS_PER_PROGRAM,
        BLOCK_ROWS=weight.block_rows,
        num_warps=4,
        maxnreg=128,  # room to ask for all weights at once
    )
    launch(
        _add_runs_kernel,
        (out.shape[1] // COLUMNS.value, len(out)),
        products,
        scales,
        out,
        WIDTH=width,
        RUNS=runs,
        AT_ONCE=RUNS_PER_LOAD,
        ACTIVATION=activation and tuple(activation),
        num_warps=2,
        maxnreg=255,
    )
    return out
