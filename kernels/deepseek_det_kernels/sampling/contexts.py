"""Handles the tokens that the host has not seen yet: as a step's inputs, and in context hashes.

Reduction order: none matters, as the hash's terms are integers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..context_hash import FIRST_MULTIPLIER, SECOND_MULTIPLIER
from ..formats import Contexts, History, StepTokens
from ..launch import ceil_div, launch
from ..primitives import await_inputs

BLOCK = 128
FIRST = tl.constexpr(FIRST_MULTIPLIER + 2**64)
SECOND = tl.constexpr(SECOND_MULTIPLIER + 2**64)


@triton.jit(do_not_specialize=["count", "table_stride", "drawn_width", "lead"])
def _enter_kernel(
    ids_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    drawn_ptr: tl.tensor,
    count: int,
    table_stride: int,
    drawn_width: int,
    lead: int,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = tokens < count
    ids = tl.load(ids_ptr + tokens, live, 0)
    positions = tl.load(positions_ptr + tokens, live, 0)
    slots = tl.load(slots_ptr + tokens, live, 0)
    rows = tl.load(table_rows_ptr + tokens, live, 0).to(tl.int64)
    drawn = tl.load(drawn_ptr + rows * drawn_width + (positions + lead) % drawn_width)
    ids = tl.where(ids < 0, drawn, ids)
    tl.store(ids_ptr + tokens, ids, live)
    tl.store(token_ids_ptr + slots, ids, live)
    tl.store(table_ptr + rows * table_stride + positions, slots, live)


def enter_tokens(tokens: StepTokens, history: History) -> None:
    """Replace each IN_FLIGHT id with its draw, and enter the tokens in the history."""
    table, token_ids, drawn, lead = history
    count = len(tokens.ids)
    sizes = count, table.stride(0), drawn.shape[1], lead
    grid = (ceil_div(count, BLOCK),)
    launch(_enter_kernel, grid, *tokens, table, token_ids, drawn, *sizes, BLOCK)


@triton.jit
def _terms(token_ids: tl.tensor, positions: tl.tensor) -> tl.tensor:
    x = (((positions + 1).to(tl.int64) << 32) + token_ids).to(tl.uint64)
    x = (x ^ (x >> 30)) * FIRST
    x = (x ^ (x >> 27)) * SECOND
    return (x ^ (x >> 31)).to(tl.int64)


@triton.jit(do_not_specialize=["table_stride", "lead"])
def _hash_kernel(
    hashes_ptr: tl.tensor,
    hashed_lengths_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_stride: int,
    lead: int,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0)
    total = tl.load(hashes_ptr + row)
    length = tl.load(lengths_ptr + row)
    slots_ptr = table_ptr + tl.load(table_rows_ptr + row).to(tl.int64) * table_stride - lead
    for start in range(tl.load(hashed_lengths_ptr + row), length, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        slots = tl.load(slots_ptr + positions, mask=positions < length, other=0)
        terms = _terms(tl.load(token_ids_ptr + slots), positions)
        total += tl.sum(tl.where(positions < length, terms, 0), 0)
    tl.store(out_ptr + row, total)


def hash_contexts(contexts: Contexts, history: History) -> Tensor:
    """The int64 hash of each whole context."""
    out = torch.empty_like(contexts.hashes)
    table, token_ids, _, lead = history
    launch(
        _hash_kernel,
        (len(out),),
        *contexts,
        table,
        token_ids,
        out,
        table.stride(0),
        lead,
        BLOCK,
        num_warps=1,
    )
    return out
