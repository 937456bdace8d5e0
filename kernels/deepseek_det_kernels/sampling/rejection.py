"""Top-k, top-p and min-p without a sort.

Each filter keeps a head of the order (higher logit, then lower id). If the unfiltered draw is in
that head, it is the filtered draw too. If not, nor is any token after it, and the draw is made
again, with the same noise, among the tokens before it. That takes 1 / top_p rounds or so, and about
log(vocabulary) at worst.

Reduction order: none matters. Probabilities are summed as 40-bit integers, and maxima have ties.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ..formats import MASS_UNIT, DrawSettings, Filters
from ..launch import launch, power_of_two
from ..primitives import INTERPRETED, await_inputs
from .gumbel import NO_ID, best_of, noise

UNIT = tl.constexpr(MASS_UNIT)
MOST_COLUMNS = 8192


@triton.jit
def relative_probability(logits: tl.tensor, scale: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """A token's probability over the likeliest one's, with the bits of torch's `exp`."""
    exponent = logits * scale - peak * scale
    return tl.exp(exponent) if INTERPRETED else libdevice.exp(exponent)


@triton.jit
def _load(row_ptr: tl.tensor, ids: tl.tensor, width: int) -> tl.tensor:
    return tl.load(row_ptr + ids, mask=ids < width, other=float("-inf"))


@triton.jit
def _is_ahead(logits: tl.tensor, ids: tl.tensor, logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (logits > logit) | (logits == logit) & (ids < token)


@triton.jit
def _redraw_kernel(
    logits_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    greedy_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    hashes_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    top_k_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    min_p_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    width: int,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens_ptr + row)
    top_k = tl.load(top_k_ptr + row)
    top_p = tl.load(top_p_ptr + row)
    min_p = tl.load(min_p_ptr + row)
    is_filtered = (top_k < width) | (top_p < 1) | (min_p > 0)
    if (token < 0) | (tl.load(greedy_ptr + row) != 0) | (not is_filtered):
        return
    row_ptr = logits_ptr + row * width
    scale = tl.load(scales_ptr + row)
    lanes = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in tl.range(0, width, BLOCK, num_stages=3):
        peaks = tl.maximum(peaks, _load(row_ptr, start + lanes, width))
    peak = tl.max(peaks, 0)

    is_kept = False
    while not is_kept:
        logit = tl.load(row_ptr + token)
        masses = tl.zeros((BLOCK // 4,), tl.int64)
        masses_ahead = tl.zeros((BLOCK // 4,), tl.int64)
        counts_ahead = tl.zeros((BLOCK // 4,), tl.int32)
        for start in tl.range(0, width, BLOCK, num_stages=3):
            logits = _load(row_ptr, start + lanes, width)
            mass = (relative_probability(logits, scale, peak) * UNIT).to(tl.int64)
            is_ahead = _is_ahead(logits, start + lanes, logit, token)
            masses += tl.sum(mass.reshape(BLOCK // 4, 4), 1)
            masses_ahead += tl.sum(tl.where(is_ahead, mass, 0).reshape(BLOCK // 4, 4), 1)
            counts_ahead += tl.sum(is_ahead.to(tl.int32).reshape(BLOCK // 4, 4), 1)
        count = tl.sum(counts_ahead, 0)
        limit = (top_p.to(tl.float64) * tl.sum(masses, 0).to(tl.float64)).to(tl.int64)
        is_kept = (count < top_k) & ((top_p >= 1) | (tl.sum(masses_ahead, 0) <= limit))
        is_kept = (count == 0) | is_kept & (relative_probability(logit, scale, peak) >= min_p)
        if not is_kept:
            best_scores = tl.full((BLOCK,), float("-inf"), tl.float32)
            best_ids = tl.full((BLOCK,), NO_ID, tl.int32)
            for start in range(0, width, BLOCK):
                logits = _load(row_ptr, start + lanes, width)
                scores = logits * scale + noise(
                    seeds_ptr, hashes_ptr, indices_ptr, row, start, BLOCK
                )
                wins = _is_ahead(logits, start + lanes, logit, token) & (scores > best_scores)
                best_scores = tl.where(wins, scores, best_scores)
                best_ids = tl.where(wins, start + lanes, best_ids)
            _, token = best_of(best_scores, best_ids)
    tl.store(tokens_ptr + row, token)


def redraw(logits: Tensor, settings: DrawSettings, filters: Filters, token_ids: Tensor) -> None:
    """Turn `token_ids`, drawn without filters, into the draws with them."""
    rows, width = logits.shape
    block = min(power_of_two(width, 512), MOST_COLUMNS)
    launch(
        _redraw_kernel,
        (rows,),
        logits.contiguous(),
        *settings,
        *filters,
        token_ids,
        width,
        BLOCK=block,
        num_warps=block // 256,
    )
