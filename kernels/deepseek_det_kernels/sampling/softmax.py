"""The normalizer of a log-softmax.

Reduction order: a row is cut into chunks of 4,096 columns. Each chunk sums exp(x - its own peak)
with `tree_sum`; the chunks' sums are scaled to the row's peak and joined by another `tree_sum`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import Normalizer
from ..launch import ceil_div, launch, power_of_two
from ..primitives import await_inputs, tree_sum

CHUNK = 4096


@triton.jit
def _exp_sum_kernel(
    logits_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    row_stride: int,
    width: int,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits_ptr + row * row_stride + columns, mask=columns < width, other=float("-inf"))
    x = x.to(tl.float32) * tl.load(scales_ptr + row)
    peak = tl.max(x, 0)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks_ptr + chunk, peak)
    tl.store(totals_ptr + chunk, tree_sum(tl.where(x == float("-inf"), 0.0, tl.exp(x - peak))))


@triton.jit
def _join_kernel(
    peaks_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, BLOCK)
    peaks = tl.load(peaks_ptr + row * CHUNKS + chunks, mask=chunks < CHUNKS, other=float("-inf"))
    totals = tl.load(totals_ptr + row * CHUNKS + chunks, mask=chunks < CHUNKS, other=0.0)
    peak = tl.max(peaks, 0)
    tl.store(peak_ptr + row, peak)
    tl.store(log_total_ptr + row, tl.log(tree_sum(totals * tl.exp(peaks - peak))))


def normalizer(logits: Tensor, scales: Tensor) -> Normalizer:
    """Find the peak and log-sum of logits [rows, width], each row times its float32 scale."""
    rows, width = logits.shape
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    chunks = ceil_div(width, CHUNK)
    peaks, totals = (logits.new_empty(rows, chunks, dtype=torch.float32) for _ in range(2))
    result = Normalizer(peaks.new_empty(rows), peaks.new_empty(rows))
    launch(
        _exp_sum_kernel,
        (rows, chunks),
        logits,
        scales.contiguous(),
        peaks,
        totals,
        logits.stride(0),
        width,
        CHUNK,
    )
    launch(
        _join_kernel, (rows,), peaks, totals, *result, chunks, power_of_two(chunks, 2), num_warps=1
    )
    return result
