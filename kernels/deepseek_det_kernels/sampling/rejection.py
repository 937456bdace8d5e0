"""Top-k, top-p and min-p without a sort.

Each filter keeps a head of the order (higher logit, then lower id). If the unfiltered draw is in
that head, it is the filtered draw too. If not, nor is any token after it, and the draw is made
again, with the same noise, among the tokens before it. That takes 1 / top_p rounds or so, and about
log(vocabulary) at worst.

Most rows need only the first round, so three launches spread it over chunks of each row. In a
fourth, one program for each row finishes the rounds that are left.

Reduction order: none matters. Probabilities are summed as 40-bit integers, and maxima have ties.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ..formats import MASS_UNIT, DrawSettings, Filters
from ..launch import ceil_div, launch, power_of_two
from ..primitives import INTERPRETED, await_inputs
from .gumbel import NO_ID, best_of, noise

UNIT = tl.constexpr(MASS_UNIT)
CHUNK = 4096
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
def _survey(
    row: tl.tuple,
    span: tl.tuple,
    token: tl.tensor,
    peak: tl.tensor,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Of the ids in `span`: their mass, and the mass and the number of those ahead of `token`."""
    row_ptr, width, scale = row
    logit = tl.load(row_ptr + token)
    masses = tl.zeros((BLOCK // 4,), tl.int64)
    masses_ahead = tl.zeros((BLOCK // 4,), tl.int64)
    counts_ahead = tl.zeros((BLOCK // 4,), tl.int32)
    for start in tl.range(span[0], span[1], BLOCK, num_stages=STAGES):
        ids = start + tl.arange(0, BLOCK)
        logits = _load(row_ptr, ids, width)
        mass = (relative_probability(logits, scale, peak) * UNIT).to(tl.int64)
        is_ahead = _is_ahead(logits, ids, logit, token)
        masses += tl.sum(mass.reshape(BLOCK // 4, 4), 1)
        masses_ahead += tl.sum(tl.where(is_ahead, mass, 0).reshape(BLOCK // 4, 4), 1)
        counts_ahead += tl.sum(is_ahead.to(tl.int32).reshape(BLOCK // 4, 4), 1)
    return tl.sum(masses, 0), tl.sum(masses_ahead, 0), tl.sum(counts_ahead, 0).to(tl.int64)


@triton.jit
def _is_kept(
    row: tl.tuple, filters: tl.tuple, token: tl.tensor, peak: tl.tensor, survey: tl.tuple
) -> tl.tensor:
    row_ptr, _, scale = row
    top_k, top_p, min_p = filters
    mass, mass_ahead, count = survey
    limit = (top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64)
    is_likely = relative_probability(tl.load(row_ptr + token), scale, peak) >= min_p
    return (count == 0) | (count < top_k) & ((top_p >= 1) | (mass_ahead <= limit)) & is_likely


@triton.jit
def _best_ahead(
    row: tl.tuple, span: tl.tuple, token: tl.tensor, source: tl.tuple, BLOCK: tl.constexpr
) -> tl.tuple:
    """The draw among the ids in `span` that are ahead of `token`: its score, and its id."""
    row_ptr, width, scale = row
    logit = tl.load(row_ptr + token)
    best_scores = tl.full((BLOCK,), float("-inf"), tl.float32)
    best_ids = tl.full((BLOCK,), NO_ID, tl.int32)
    for start in range(span[0], span[1], BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = _load(row_ptr, ids, width)
        scores = logits * scale + noise(source[0], source[1], source[2], source[3], start, BLOCK)
        wins = _is_ahead(logits, ids, logit, token) & (scores > best_scores)
        best_scores = tl.where(wins, scores, best_scores)
        best_ids = tl.where(wins, ids, best_ids)
    return best_of(best_scores, best_ids)


@triton.jit
def _of_chunks(
    first_ptr: tl.tensor, other: tl.constexpr, CHUNKS: tl.constexpr, ROOM: tl.constexpr
) -> tl.tensor:
    chunks = tl.arange(0, ROOM)
    return tl.load(first_ptr + chunks, chunks < CHUNKS, other)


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
    floats_ptr: tl.tensor,  # [rows, 2, chunks]: peaks, and the scores of new draws
    integers_ptr: tl.tensor,  # [rows, 4, chunks]: the surveys, and the ids of new draws
    width: int,
    STAGE: tl.constexpr,
    CHUNKS: tl.constexpr,
    ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    number = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens_ptr + number)
    filters = tl.load(top_k_ptr + number), tl.load(top_p_ptr + number), tl.load(min_p_ptr + number)
    is_filtered = (filters[0] < width) | (filters[1] < 1) | (filters[2] > 0)
    if (token < 0) | (tl.load(greedy_ptr + number) != 0) | (not is_filtered):
        return
    row = logits_ptr + number * width, width, tl.load(scales_ptr + number)
    source = seeds_ptr, hashes_ptr, indices_ptr, number
    floats_ptr += number * (2 * CHUNKS)
    integers_ptr += number * (4 * CHUNKS)
    chunk = tl.program_id(1)
    span = chunk * BLOCK, (chunk + 1) * BLOCK
    if STAGE == "peak":
        tl.store(floats_ptr + chunk, tl.max(_load(row[0], span[0] + tl.arange(0, BLOCK), width), 0))
    else:
        peak = tl.max(_of_chunks(floats_ptr, float("-inf"), CHUNKS, ROOM), 0)
    if STAGE == "survey":
        survey = _survey(row, span, token, peak, BLOCK, 1)
        for field in tl.static_range(3):
            tl.store(integers_ptr + field * CHUNKS + chunk, survey[field])
    if STAGE == "draw" or STAGE == "finish":
        survey = ()
        for field in tl.static_range(3):
            survey += (tl.sum(_of_chunks(integers_ptr + field * CHUNKS, 0, CHUNKS, ROOM), 0),)
        if _is_kept(row, filters, token, peak, survey):
            return
    if STAGE == "draw":
        score, best = _best_ahead(row, span, token, source, BLOCK)
        tl.store(floats_ptr + CHUNKS + chunk, score)
        tl.store(integers_ptr + 3 * CHUNKS + chunk, best)
    if STAGE == "finish":
        scores = _of_chunks(floats_ptr + CHUNKS, float("-inf"), CHUNKS, ROOM)
        ids = _of_chunks(integers_ptr + 3 * CHUNKS, NO_ID, CHUNKS, ROOM)
        _, token = best_of(scores, ids.to(tl.int32))
        whole = 0, width
        while not _is_kept(row, filters, token, peak, _survey(row, whole, token, peak, BLOCK, 3)):
            _, token = _best_ahead(row, whole, token, source, BLOCK)
        tl.store(tokens_ptr + number, token)


def redraw(logits: Tensor, settings: DrawSettings, filters: Filters, token_ids: Tensor) -> None:
    """Turn `token_ids`, drawn without filters, into the draws with them."""
    rows, width = logits.shape
    chunks = ceil_div(width, CHUNK)
    floats = logits.new_empty(rows, 2, chunks)
    integers = logits.new_empty(rows, 4, chunks, dtype=torch.int64)
    operands = logits.contiguous(), *settings, *filters, token_ids, floats, integers, width
    sizes = chunks, power_of_two(chunks)
    for stage in ("peak", "survey", "draw"):
        launch(_redraw_kernel, (rows, chunks), *operands, stage, *sizes, CHUNK, num_warps=8)
    block = min(power_of_two(width, 512), MOST_COLUMNS)
    launch(_redraw_kernel, (rows,), *operands, "finish", *sizes, block, num_warps=block // 256)
