"""The head and the log-probs in one, with no more than a tile of logits at a time.

A row's bits do not depend on the rows beside it, so the log-probs are the server's. The backward
pass computes the logits again: by columns for the weight's gradient, and by rows for the input's.
So each gradient is one product, rounded once, and needs no float32 copy to add into.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepseek_det.layers.ops import pick_ops
from deepseek_det.sampling.logprobs import logprobs_at

from .gradients import backward_pass, for_product

TILE_ELEMENTS = 2**24
TILE_UNIT = 128  # of rows or columns


class Targets(NamedTuple):
    """What a pass is to score. The head's input at position p scores `token_ids` at p."""

    token_ids: Tensor  # [batch, length], int64
    wanted: Tensor  # [batch, length], bool
    scale: float  # 1 / temperature
    with_entropy: bool


def _tiles(size: int, other_size: int) -> Iterator[slice]:
    step = max(TILE_ELEMENTS // max(other_size, 1) // TILE_UNIT, 1) * TILE_UNIT
    return (slice(start, start + step) for start in range(0, size, step))


class _Rows(NamedTuple):
    """What the backward pass knows of each scored token."""

    token_ids: Tensor
    log_total: Tensor  # of exp(scaled logits)
    entropy: Tensor
    logprob_grad: Tensor
    entropy_grad: Tensor

    def take(self, rows: slice) -> "_Rows":
        return _Rows(*(column[rows] for column in self))


def _logits_gradient(
    x: Tensor, weight: Tensor, first_id: int, rows: _Rows, scale: float, through_entropy: bool
) -> Tensor:
    """The gradient of the logits from `first_id` on, whose rows of the head are `weight`."""
    logits = pick_ops(x.device.type, False).matmul(x, weight.T, out_dtype=torch.float32)
    logprobs = logits.mul_(scale).sub_(rows.log_total[:, None])
    factor = -scale * rows.logprob_grad[:, None]
    if through_entropy:
        slope = (logprobs + rows.entropy[:, None]).mul_(-scale * rows.entropy_grad[:, None])
        factor = slope.add_(factor)
    grad = logprobs.exp_().mul_(factor)
    column = rows.token_ids - first_id
    own = scale * rows.logprob_grad * ((column >= 0) & (column < len(weight)))
    # One id to a row, so no two additions meet.
    grad.scatter_add_(1, column.clamp(0, len(weight) - 1)[:, None], own[:, None])
    return grad.to(x.dtype)


class _ScoringHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Targets) -> Tensor:
        ops = pick_ops(x.device.type, True)
        sequences, positions = targets.wanted.nonzero(as_tuple=True)
        token_ids = targets.token_ids[sequences, positions]
        found = x.new_zeros(len(token_ids), 3, dtype=torch.float32)
        logprobs, entropy, log_total = found.unbind(1)
        for rows in _tiles(len(token_ids), len(weight)):
            own = x[sequences[rows], positions[rows]]
            logits = ops.matmul(own, weight.T, out_dtype=torch.float32)
            scales = logits.new_full((len(logits),), targets.scale)
            ids = token_ids[rows, None]
            logprobs[rows] = logprobs_at(ops, logits, scales, ids)[:, 0]
            log_total[rows] = logits.mul_(targets.scale).logsumexp(1)
            if targets.with_entropy:
                every = logits.sub_(log_total[rows, None])
                entropy[rows] = -every.exp().mul_(every).sum(1)
        ctx.save_for_backward(x, weight, sequences, positions, token_ids, log_total, entropy)
        ctx.targets = targets
        out = found.new_zeros(*targets.wanted.shape, 2)
        out[sequences, positions] = found[:, :2]
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, sequences, positions, *known = ctx.saved_tensors
        rows = _Rows(*known, *grad[sequences, positions].unbind(1))
        scale = ctx.targets.scale
        through_entropy = ctx.targets.with_entropy and bool(rows.entropy_grad.any())
        x_grad = None
        weight_grad = None
        if ctx.needs_input_grad[1]:
            weight_grad = torch.empty_like(weight)
            scored = x[sequences, positions]
            for ids in _tiles(len(weight), len(scored)):
                tile = _logits_gradient(
                    scored, weight[ids], ids.start, rows, scale, through_entropy
                )
                torch.mm(tile.T, scored, out=weight_grad[ids])
            del scored
        if ctx.needs_input_grad[0]:
            x_grad = torch.zeros_like(x)
            matrix = for_product(weight)
            for part in _tiles(len(sequences), len(weight)):
                places = sequences[part], positions[part]
                tile = _logits_gradient(
                    x[places], weight, 0, rows.take(part), scale, through_entropy
                )
                x_grad[places] = (for_product(tile) @ matrix).to(x.dtype)
        return x_grad, weight_grad, None


def scoring_head(x: Tensor, weight: Tensor, targets: Targets) -> Tensor:
    """[batch, length, 2] in float32: log-probs and entropies, or zeros where none is wanted."""
    with torch.autocast(x.device.type, enabled=False):
        return _ScoringHead.apply(x, weight, targets)
