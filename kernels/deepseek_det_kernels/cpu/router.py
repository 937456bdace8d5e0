"""Choose each token's experts.

Sums are `tree_sum`s, and a tie goes to the lower id.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..formats import HashRouting, Routes, Routing
from .primitives import tree_sum


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _softplus(x: Tensor) -> Tensor:
    """The quotient makes up for what 1 + small loses of a small number."""
    small = (-x.abs()).exp()
    more = 1 + small
    return x.clamp(min=0) + torch.where(more == 1, small, more.log() * (small / (more - 1)))


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, hashed: HashRouting | None = None
) -> Routes:
    if routing.scoring == "sigmoid":
        scores = 1 / (1 + (-logits).exp())
    elif routing.scoring == "sqrtsoftplus":
        scores = _softplus(logits).sqrt()
    else:
        scores = (logits - logits.amax(-1, keepdim=True)).exp()
        scores = scores / tree_sum(scores)
    return pick(scores, bias, routing, hashed, tree_sum)


def pick(
    scores: Tensor,
    bias: Tensor | None,
    routing: Routing,
    hashed: HashRouting | None,
    row_sum: Callable[[Tensor], Tensor],
) -> Routes:
    tokens, experts = scores.shape
    choice = scores if bias is None else scores + bias
    if hashed:
        choice = (hashed.table[hashed.token_ids, :, None] == torch.arange(experts)).sum(1)
        scores = scores * choice
    if routing.kept_groups < routing.groups:
        grouped = choice.unflatten(1, (routing.groups, -1))
        group_scores = tree_sum(grouped.topk(routing.group_scored_by).values)[..., 0]
        dropped = torch.ones_like(group_scores, dtype=torch.bool)
        dropped.scatter_(1, _best(group_scores, routing.kept_groups), False)
        choice = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    ranked = _best(choice, routing.top_k)
    weights = scores.gather(1, ranked)
    if routing.normalize:
        weights = weights / (row_sum(weights) + 1e-20)
    ids, order = ranked.sort(1)
    weights = weights.gather(1, order)
    shared = torch.arange(experts, experts + routing.shared).expand(tokens, -1)
    weights = torch.cat([weights * routing.scale, weights.new_ones(shared.shape)], 1)
    return Routes(weights, torch.cat([ids, shared], 1).int(), ranked.int())
