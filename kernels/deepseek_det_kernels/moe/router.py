"""Choose each token's experts from its float32 router logits.

Reduction order: one program per token. The softmax denominator is a `tree_sum`; the weights' sum
runs from the best expert down. A tie goes to the lower id, for groups as for experts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import HashRouting, Routes, Routing
from ..launch import launch, power_of_two
from ..primitives import await_inputs, tree_sum

# Stands for NaN, so that a broken token still gets distinct, valid experts.
LOWEST = tl.constexpr(-1e38)


@triton.jit
def _in_best_groups(choice: tl.tensor, KEPT: tl.constexpr, SCORED_BY: tl.constexpr) -> tl.tensor:
    groups = tl.arange(0, choice.shape[0])
    members = tl.arange(0, choice.shape[1])[None, :]
    score = tl.max(choice, 1)
    if SCORED_BY == 2:
        best = tl.min(tl.where(choice == score[:, None], members, choice.shape[1]), 1)
        score += tl.max(tl.where(members == best[:, None], float("-inf"), choice), 1)
    ahead = (score[None, :] > score[:, None]) | (score[None, :] == score[:, None]) & (
        groups[None, :] < groups[:, None]
    )
    return (tl.sum(ahead.to(tl.int32), 1) < KEPT)[:, None]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for what 1 + small loses of a small number."""
    small = tl.exp(-tl.abs(x))
    more = 1.0 + small
    share = tl.div_rn(small, tl.where(more == 1.0, 1.0, more - 1.0))
    return tl.maximum(x, 0.0) + tl.where(more == 1.0, small, tl.log(more) * share)


@triton.jit
def _route_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    hash_table_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    ranked_ptr: tl.tensor,
    scale: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SCORED_BY: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    cells = tl.arange(0, BLOCK_G * BLOCK_E)
    experts = cells // BLOCK_E * (EXPERTS // GROUPS) + cells % BLOCK_E
    live = (cells // BLOCK_E < GROUPS) & (cells % BLOCK_E < EXPERTS // GROUPS)
    logits = tl.load(logits_ptr + token * EXPERTS + experts, mask=live, other=float("-inf"))
    if SCORING == "sigmoid":
        scores = tl.div_rn(1.0, 1.0 + tl.exp(-logits))
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt_rn(_softplus(logits))
    else:
        scores = tl.exp(logits - tl.max(logits, 0))
        scores = tl.div_rn(scores, tree_sum(scores))
    choice = scores
    if bias_ptr is not None:
        choice += tl.load(bias_ptr + experts, mask=live, other=0.0)
    if hash_table_ptr is not None:
        hash_table_ptr += tl.load(token_ids_ptr + token).to(tl.int64) * TOP_K
        choice = tl.zeros_like(scores)
        for place in tl.static_range(TOP_K):
            choice += (experts == tl.load(hash_table_ptr + place)).to(tl.float32)
        scores *= choice
    choice = tl.where(live, tl.where(choice > LOWEST, choice, LOWEST), float("-inf"))
    if KEPT < GROUPS:
        grouped = tl.reshape(choice, (BLOCK_G, BLOCK_E))
        grouped = tl.where(_in_best_groups(grouped, KEPT, SCORED_BY), grouped, float("-inf"))
        choice = tl.reshape(grouped, (BLOCK_G * BLOCK_E,))

    ranks = tl.arange(0, BLOCK_K)
    ids = EXPERTS + ranks - TOP_K
    weights = tl.zeros((BLOCK_K,), tl.float32)
    total = 0.0
    chosen = ()  # type: tuple
    # As integers in the same order, which a warp reduces in one instruction.
    # Adding zero makes -0 a tie with +0.
    keys = (choice + 0.0).to(tl.int32, bitcast=True)
    score_bits = scores.to(tl.int32, bitcast=True)
    keys ^= keys >> 31 & 0x7FFFFFFF
    for rank in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys, 0), experts, EXPERTS), 0)
        is_best = live & (experts == best)
        weight = tl.sum(tl.where(is_best, score_bits, 0), 0).to(tl.float32, bitcast=True)
        ids = tl.where(ranks == rank, best, ids)
        weights = tl.where(ranks == rank, weight, weights)
        keys = tl.where(is_best, -0x7FFFFFFF, keys)
        total += weight
        chosen += (best,)
    if NORMALIZE:
        weights = tl.div_rn(weights, total + 1e-20)
    tl.store(ranked_ptr + token * TOP_K + ranks, ids, mask=ranks < TOP_K)
    places = tl.maximum(ranks - TOP_K, 0)
    for rank in tl.static_range(TOP_K):
        places += (chosen[rank] < ids).to(tl.int32)
    picks = token * (TOP_K + SHARED) + places
    tl.store(
        weights_ptr + picks,
        tl.where(ranks < TOP_K, weights * scale, 1.0),
        mask=ranks < TOP_K + SHARED,
    )
    tl.store(ids_ptr + picks, ids, mask=ranks < TOP_K + SHARED)


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, hashed: HashRouting | None = None
) -> Routes:
    """Each token's picks. `bias` moves the choice, not the weights.

    With `hashed`, picks of weight 0 fill in for repeats, so that a token's picks are distinct.
    """
    tokens, experts = logits.shape
    picks = routing.top_k + routing.shared
    weights = logits.new_empty(tokens, picks)
    ids = logits.new_empty(tokens, picks, dtype=torch.int32)
    ranked = ids.new_empty(tokens, routing.top_k)
    launch(
        _route_kernel,
        (tokens,),
        logits.contiguous(),
        bias,
        *(hashed or (None, None)),
        weights,
        ids,
        ranked,
        float(routing.scale),
        experts,
        routing.top_k,
        routing.shared,
        routing.scoring,
        routing.normalize,
        routing.groups,
        routing.kept_groups,
        routing.group_scored_by,
        power_of_two(routing.groups),
        power_of_two(experts // routing.groups, 2),
        power_of_two(picks),
        num_warps=1,
    )
    return Routes(weights, ids, ranked)
