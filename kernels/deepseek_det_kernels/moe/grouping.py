"""Sorts a batch's picks by expert, and cuts each expert's picks into blocks of rows.

Integers only.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, power_of_two
from ..primitives import await_inputs


class Groups(NamedTuple):
    """A batch's picks by expert. A pick's number is token * picks_per_token + rank."""

    ids: Tensor  # [tokens, picks_per_token], distinct within a token
    # [experts]; a lone token needs no sorting, and has neither this nor members.
    counts: Tensor | None
    members: Tensor | None  # [experts, tokens]: the first `counts` of each row are pick numbers


@triton.jit(do_not_specialize=["tokens"])
def _group_kernel(
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tokens: int,
    PICKS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    expert = tl.program_id(0)
    count = 0
    ranks = tl.arange(0, BLOCK_P)[None, :]
    for start in range(0, tokens, BLOCK):
        rows = start + tl.arange(0, BLOCK)[:, None]
        ids = tl.load(
            ids_ptr + rows * PICKS + ranks, mask=(rows < tokens) & (ranks < PICKS), other=-1
        )
        # A token picks an expert once at most.
        numbers = tl.max(tl.where(ids == expert, rows * PICKS + ranks, -1), 1)
        hits = (numbers >= 0).to(tl.int32)
        tl.store(
            members_ptr + expert.to(tl.int64) * tokens + count + tl.cumsum(hits, 0) - 1,
            numbers,
            mask=hits > 0,
        )
        count += tl.sum(hits, 0)
    tl.store(counts_ptr + expert, count)


def group(ids: Tensor, experts: int) -> Groups:
    tokens, picks = ids.shape
    ids = ids.contiguous()
    if tokens == 1:
        return Groups(ids, None, None)
    counts = ids.new_empty(experts)
    members = ids.new_empty(experts, tokens)
    block, warps = (64, 4) if tokens <= 64 else (256, 8) if tokens <= 512 else (2048, 16)
    launch(
        _group_kernel,
        (experts,),
        ids,
        counts,
        members,
        tokens,
        picks,
        power_of_two(picks),
        block,
        num_warps=warps,
    )
    return Groups(ids, counts, members)


@triton.jit
def block_of_picks(
    block: tl.tensor,
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's expert (EXPERTS or more for a spare block),
    its pick numbers, and which of those are real.
    """
    lanes = tl.arange(0, BLOCK_M)
    if counts_ptr is None:
        expert = tl.load(ids_ptr + block)
        picks = block + 0 * lanes
        live = lanes == 0
    else:
        # Shared experts have the last ids, and go first: at the end, memory would idle while their
        # later blocks read from L2.
        experts = EXPERTS - 1 - tl.arange(0, BLOCK_E)
        blocks = tl.cdiv(tl.load(counts_ptr + experts, mask=experts >= 0, other=0), BLOCK_M)
        passed = tl.cumsum(blocks, 0) <= block
        expert = EXPERTS - 1 - tl.sum(passed.to(tl.int32), 0)
        expert = tl.where(expert < 0, EXPERTS, expert)
        lanes += (block - tl.sum(tl.where(passed, blocks, 0), 0)) * BLOCK_M
        live = lanes < tl.load(counts_ptr + expert, mask=expert < EXPERTS, other=0)
        picks = tl.load(members_ptr + expert.to(tl.int64) * tokens + lanes, mask=live, other=0)
    return expert.to(tl.int64), picks.to(tl.int64), live


def most_blocks(groups: Groups, experts: int, block_rows: int) -> int:
    picks = groups.ids.numel()
    return min(picks, experts + picks // block_rows)


class Blocks(NamedTuple):
    """What `block_of_picks` finds, written out for a kernel that has no time to search."""

    picks: Tensor  # [blocks, rows], with -1 for a spare row
    experts: Tensor  # [blocks]
    # [2]: how many blocks are not spare, and a zero from which one kernel may count its tiles
    used: Tensor


@triton.jit(do_not_specialize=["tokens"])
def _list_blocks_kernel(
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    used_ptr: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    block = tl.program_id(0)
    experts = tl.arange(0, BLOCK_E)
    expert, picks, live = block_of_picks(
        block, ids_ptr, counts_ptr, members_ptr, tokens, EXPERTS, BLOCK_E, BLOCK_M
    )
    tl.store(picks_ptr + block * BLOCK_M + tl.arange(0, BLOCK_M), tl.where(live, picks, -1))
    tl.store(experts_ptr + block, expert)
    if block == 0:
        tl.store(used_ptr + 1, 0)
        tl.store(
            used_ptr,
            tl.sum(
                tl.cdiv(tl.load(counts_ptr + experts, mask=experts < EXPERTS, other=0), BLOCK_M), 0
            ),
        )


def list_blocks(groups: Groups, experts: int, block_rows: int) -> Blocks:
    """List each expert's blocks of picks. The groups must have more than one token."""
    most = most_blocks(groups, experts, block_rows)
    new = groups.ids.new_empty
    blocks = Blocks(new(most, block_rows), new(most), new(2))
    launch(
        _list_blocks_kernel,
        (most,),
        *groups,
        *blocks,
        len(groups.ids),
        experts,
        power_of_two(experts),
        block_rows,
        num_warps=1,
    )
    return blocks
