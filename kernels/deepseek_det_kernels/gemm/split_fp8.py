"""A narrow block FP8 product of a few rows, spread along K so that every processor reads weights.

Each run of 128 channels is multiplied from zero, so any program can take it. One kernel quantizes
the runs and writes their products, and a second scales and adds them.

Reduction order: that of `fp8.py`, and the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import Activation
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import activated, await_briefly, await_inputs
from ..weight_formats import FP8_BLOCK, Fp8Weight, Rows
from .quantize import RUN, quantize, quantized_runs

COLUMNS = tl.constexpr(64)  # the tall side of `wgmma`
LANES = tl.constexpr(16)  # its other side, for each run of each row
RUNS_PER_PROGRAM = 4
RUNS_PER_LOAD = 64  # that the second kernel asks for at once
MOST_ROWS = LANES.value // RUNS_PER_PROGRAM
LEAST_DEPTH = 6144  # a shorter K takes one program less time than the second kernel costs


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
    ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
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
    inner = tl.arange(0, RUN)[None, :]
    columns = block * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    weights = ()  # type: tuple
    for run in tl.static_range(OWN_RUNS):
        weights += (tl.load(weight_ptr + columns * DEPTH + (first + run) * RUN + inner),)
    PAIRS: tl.constexpr = ROWS * OWN_RUNS  # of a row and a run; spare rows repeat the last
    rows = tl.minimum(tl.arange(0, PAIRS) // OWN_RUNS, height - 1)
    runs = first + tl.arange(0, PAIRS) % OWN_RUNS
    weight_scales = tl.load(weight_scales_ptr + block * COLUMNS // BLOCK_ROWS * RUNS + runs)
    if experts_ptr is None:
        await_inputs(PDL)
    x = tl.load(x_ptr + (rows * RUNS + runs)[:, None] * RUN + inner)
    if x_scales_ptr is None:
        x, x_scales = quantized_runs(x, POWER_OF_TWO)
    else:
        x_scales = tl.load(x_scales_ptr + rows * RUNS + runs)
    scales_ptr += ((pick * height + rows) * (WIDTH // COLUMNS) + block) * RUNS
    tl.store(scales_ptr + runs, x_scales * weight_scales)

    # Each run's weights meet all the pairs, and only that run's lanes are kept.
    x = tl.broadcast_to(x[None], (LANES // PAIRS, PAIRS, RUN)).reshape(LANES, RUN)
    lanes = tl.arange(0, LANES)[None, :]
    products = tl.zeros((COLUMNS, LANES), tl.float32)
    for run in tl.static_range(OWN_RUNS):
        products = tl.where(lanes % OWN_RUNS == run, tl.dot(weights[run], x.T), products)
    places = (pick * height + lanes // OWN_RUNS) * RUNS + first + lanes % OWN_RUNS
    tl.store(products_ptr + places * WIDTH + columns, products, lanes // OWN_RUNS < height)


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
    return (
        chip.is_hopper
        and 0 < len(x) <= MOST_ROWS
        and 0 < len(out) * width <= chip.processors * COLUMNS.value * 3 // 4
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
        *((x.contiguous(), None) if isinstance(x, Tensor) else quantize(x)),
        weight.values,
        weight.scales,
        experts,
        products,
        scales,
        len(x),
        WIDTH=width,
        RUNS=runs,
        OWN_RUNS=RUNS_PER_PROGRAM,
        ROWS=power_of_two(len(x)),
        BLOCK_ROWS=weight.block_rows,
        POWER_OF_TWO=weight.power_of_two_scales,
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
