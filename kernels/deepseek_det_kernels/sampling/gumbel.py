"""Gumbel-max sampling with counter-based noise.

A token's noise is word (id mod 4) of Philox4x32-10, keyed by the seed, at the counter (id div 4,
the context hash's low word, sample index, its high word). The only reduction is a maximum whose
ties go to the lower id, so its order does not matter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import Cutoffs, DrawSettings
from ..launch import ceil_div, launch, power_of_two
from ..primitives import await_inputs

CHUNK = 2048
NO_ID = tl.constexpr(2**31 - 1)


@triton.jit
def gumbel(bits: tl.tensor) -> tl.tensor:
    """-log(-log(1 - u)) for u = (bits + 1/2) / 2^32.

    Winners have a small u, where float32 keeps all 32 bits.
    """
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    series = u * (1.0 + u * (0.5 + u * (0.33333334 + u * 0.25)))  # 1 - u would round a small u away
    return -tl.log(tl.where(u < 0.03125, series, -tl.log(1.0 - u)))


@triton.jit
def noise(
    seeds_ptr: tl.tensor,
    hashes_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The noise of a row's COUNT token ids from `start`, which is a multiple of 4."""
    counters = start // 4 + tl.arange(0, COUNT // 4)
    zeros = tl.zeros_like(counters)
    context = tl.load(hashes_ptr + row)
    low = zeros + context.to(tl.int32)
    high = zeros + (context >> 32).to(tl.int32)
    index = zeros + tl.load(indices_ptr + row)
    first, second, third, fourth = tl.philox(tl.load(seeds_ptr + row), counters, low, index, high)
    return gumbel(tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (COUNT,)))


@triton.jit
def best_of(scores: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    score = tl.max(scores, 0)
    return score, tl.min(tl.where(scores == score, ids, NO_ID), 0)


@triton.jit
def _draw_kernel(
    logits_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    greedy_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    hashes_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    cut_logits_ptr: tl.tensor,
    cut_ids_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    width: int,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    logits = tl.load(logits_ptr + row * width + ids, mask=ids < width, other=float("-inf"))
    scores = logits
    if tl.load(greedy_ptr + row) == 0:
        start = tl.program_id(1) * CHUNK
        scores = logits * tl.load(scales_ptr + row)
        scores += noise(seeds_ptr, hashes_ptr, indices_ptr, row, start, CHUNK)
        if cut_logits_ptr is not None:
            last_logit = tl.load(cut_logits_ptr + row)
            last_id = tl.load(cut_ids_ptr + row)
            scores = tl.where(
                (logits > last_logit) | (logits == last_logit) & (ids <= last_id),
                scores,
                float("-inf"),
            )
    score, best = best_of(tl.where(logits == logits, scores, float("inf")), ids)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores_ptr + chunk, score)
    tl.store(ids_ptr + chunk, best)


@triton.jit
def _pick_kernel(
    scores_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, BLOCK)
    scores = tl.load(scores_ptr + row * CHUNKS + chunks, mask=chunks < CHUNKS, other=float("-inf"))
    score, best = best_of(
        scores, tl.load(ids_ptr + row * CHUNKS + chunks, mask=chunks < CHUNKS, other=NO_ID)
    )
    tl.store(out_ptr + row, tl.where(tl.abs(score) < float("inf"), best, -1))


def draw(logits: Tensor, settings: DrawSettings, cutoffs: Cutoffs | None = None) -> Tensor:
    """An int32 token for each row of float32 logits;
    -1 where a row holds NaN or +inf, or no finite logit.
    """
    rows, width = logits.shape
    chunks = ceil_div(width, CHUNK)
    scores = logits.new_empty(rows, chunks)
    ids = logits.new_empty(rows, chunks, dtype=torch.int32)
    out = ids.new_empty(rows)
    cuts = cutoffs or (None, None)
    launch(
        _draw_kernel,
        (rows, chunks),
        logits.contiguous(),
        *settings,
        *cuts,
        scores,
        ids,
        width,
        CHUNK,
    )
    launch(_pick_kernel, (rows,), scores, ids, out, chunks, power_of_two(chunks), num_warps=1)
    return out
