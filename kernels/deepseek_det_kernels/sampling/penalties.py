"""Lowers the logits of the tokens that a request has already drawn.

Reduction order: none matters, as the counts are integers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import History, Penalties
from ..launch import launch
from ..primitives import await_inputs

BLOCK = 2048  # positions


@triton.jit
def _tokens(
    slots_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The ids at a block of positions, and which of those lie before `stop`."""
    positions = first + tl.arange(0, BLOCK)
    live = positions < stop
    return tl.load(token_ids_ptr + tl.load(slots_ptr + positions, live, 0)), live


@triton.jit(do_not_specialize=["logits_stride", "vocab_size", "table_stride", "lead"])
def _penalize_kernel(
    logits_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    stops_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    presence_ptr: tl.tensor,
    repetition_ptr: tl.tensor,
    table_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    logits_stride: int,
    vocab_size: int,
    table_stride: int,
    lead: int,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Touches only the drawn tokens' cells, so its cost does not follow the vocabulary."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * logits_stride
    counts_ptr += row * vocab_size
    slots_ptr = table_ptr + tl.load(table_rows_ptr + row).to(tl.int64) * table_stride - lead
    start = tl.load(starts_ptr + row)
    stop = tl.load(stops_ptr + row)
    for first in range(start, stop, BLOCK):
        ids, live = _tokens(slots_ptr, token_ids_ptr, first, stop, BLOCK)
        tl.store(counts_ptr + ids, 0, live)
    tl.debug_barrier()
    for first in range(start, stop, BLOCK):
        ids, live = _tokens(slots_ptr, token_ids_ptr, first, stop, BLOCK)
        tl.atomic_add(counts_ptr + ids, 1, live, sem="relaxed")
    tl.debug_barrier()
    frequency = tl.load(frequency_ptr + row)
    presence = tl.load(presence_ptr + row)
    repetition = tl.load(repetition_ptr + row)
    for first in range(start, stop, BLOCK):
        ids, live = _tokens(slots_ptr, token_ids_ptr, first, stop, BLOCK)
        # Of a token's positions, one takes its count, and the others find 0.
        counts = tl.atomic_xchg(counts_ptr + ids, 0, live, sem="relaxed")
        live &= counts > 0
        lowered = tl.load(logits_ptr + ids, live, 0.0) - frequency * counts - presence
        scaled = tl.where(lowered > 0, tl.div_rn(lowered, repetition), lowered * repetition)
        tl.store(logits_ptr + ids, scaled, live)


def penalize(logits: Tensor, penalties: Penalties, history: History) -> None:
    """Apply frequency and presence, and then repetition, to float32 `logits` in place."""
    rows, vocab_size = logits.shape
    counts = logits.new_empty(rows, vocab_size, dtype=torch.int32)
    table, token_ids, _, lead = history
    sizes = logits.stride(0), vocab_size, table.stride(0), lead
    tensors = logits, counts, *penalties, table, token_ids
    launch(_penalize_kernel, (rows,), *tensors, *sizes, BLOCK, num_warps=16)
