"""Sparse attention in a trainer. The choice of keys has no gradient, as in transformers.

The backward pass gathers the chosen keys of one slab of tokens at a time, so its memory is bounded
and its work linear in the length. A key's gradient is summed in the order of the tokens.
"""

from typing import Any, cast

import torch
from torch import Tensor

from deepseek_det.attention.backend import concatenated
from deepseek_det.attention.sparse import SparsePlan
from deepseek_det.cache.pool import paged_operands
from deepseek_det.layers.indexer import Indexer
from deepseek_det.layers.step import Step
from deepseek_det_kernels.formats import IndexOperands, Operands

from ..packed_batch import PackedBatch
from .attention import wide_bmm
from .gradients import add_rows, backward_pass, check_no_past

SLAB = 2**26  # elements of gathered keys, or of scores, at a time


class FrozenIndexer(Indexer):
    def store(self, step: Step, x: Tensor, q_latent: Tensor) -> IndexOperands:
        with torch.no_grad():
            return super().store(step, x, q_latent)


def _gradients(
    grad: Tensor, out: Tensor, operands: Operands, chosen: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the queries and of the keys, whose latent part is the value too."""
    q, k = concatenated(operands)
    _, heads, dim = q.shape
    rank = operands.v.shape[2]
    width = chosen.shape[1]
    columns = torch.arange(width, device=q.device)
    # Each row's mean of the probabilities' gradients.
    drift = (grad * out).sum(2, keepdim=True, dtype=torch.float32)
    q_grad = torch.empty_like(q)
    k_grad = k.new_zeros(len(k), dim, dtype=torch.float32)
    size = max(SLAB // (width * max(dim, heads)), 1)
    for start in range(0, len(q), size):
        own = slice(start, start + size)
        # An early token has fewer keys. Its other columns add zeros, and each to a slot of its
        # own, since a GPU adds to one slot serially.
        is_unused = columns > positions[own, None]
        slots = torch.where(is_unused, columns + 1, chosen[own])
        k_tile = k[slots, 0]  # [tokens, width, dim]
        scores = wide_bmm(q[own], k_tile.mT).mul_(operands.scale)  # [tokens, heads, width]
        probabilities = scores.masked_fill_(is_unused[:, None], -torch.inf).softmax(2)
        score_grad = wide_bmm(grad[own], k_tile[..., :rank].mT).sub_(drift[own])
        score_grad = score_grad.mul_(probabilities).mul_(operands.scale).to(q.dtype)
        q_grad[own] = torch.bmm(score_grad, k_tile)
        tile_grad = wide_bmm(score_grad.mT, q[own])
        tile_grad[..., :rank] += wide_bmm(probabilities.to(q.dtype).mT, grad[own])
        add_rows(k_grad, slots.flatten(), tile_grad.flatten(0, 1))
    return q_grad, k_grad[:, None]


class AttendSparse(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        packed: PackedBatch,
        layer: int,
        index: IndexOperands | None,
        scale: float,
        q: Tensor,
        q_rot: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        operands = paged_operands(q, q_rot, keys, values, None, scale, window=0)
        plan = cast(SparsePlan, packed.attention)
        longest = int(packed.sequences.lengths[0])
        if index is None:  # gradient checkpointing runs layers again, in another order
            chosen = packed.choices[max(other for other in packed.choices if other < layer)]
            plan.chosen[:, :longest] = chosen
        out = plan.attend(operands._replace(indexed=index))
        if index is not None:  # the next indexer writes over the plan's
            chosen = packed.choices[layer] = plan.chosen[:, :longest].clone()
        ctx.save_for_backward(out, q, q_rot, keys, values, chosen)
        ctx.packed = packed
        ctx.scale = scale
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_no_past(ctx.packed.past)
        out, q, q_rot, keys, values, chosen = ctx.saved_tensors
        operands = paged_operands(q, q_rot, keys, values, None, ctx.scale, window=0)
        q_grad, k_grad = _gradients(grad, out, operands, chosen, ctx.packed.positions)
        dims = [q.shape[2], q_rot.shape[2]]
        latent_grad, rotary_grad = k_grad.split(dims, 2)
        return None, None, None, None, *q_grad.split(dims, 2), rotary_grad, latent_grad
