"""Sparse attention in a trainer. The choice of keys has no gradient, as in transformers.

The backward pass gathers the chosen keys of one slab of tokens at a time, so its memory is bounded
and its work linear in the length. A key's gradient is summed in the order of the tokens.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from deepseek_det.attention.backend import concatenated
from deepseek_det.attention.sparse import SparsePlan
from deepseek_det.cache.pool import paged_operands
from deepseek_det.layers.indexer import Indexer
from deepseek_det.layers.step import Step
from deepseek_det_kernels.formats import IndexOperands

from ..packed_batch import PackedBatch
from .attention import wide_bmm
from .gradients import add_rows, backward_pass, check_no_past

SLAB = 2**26  # elements of gathered keys, or of scores, at a time
KERNEL_SLAB = 2**28  # the kernels keep one 16-bit tensor of that size, and torch several


class FrozenIndexer(Indexer):
    def store(self, step: Step, x: Tensor, q_latent: Tensor) -> IndexOperands:
        with torch.no_grad():
            return super().store(step, x, q_latent)


def _add_gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    listed: tuple[Tensor, Tensor],
    scale: float,
    sinks: Tensor | None,
    out: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    """As `add_gradients` of the kernels, for any device and dtype."""
    q_grad, k_grad = out
    rows, is_unused = listed
    rank = grad.shape[2]
    # An unused column adds zeros, and each to a row of its own, since a GPU adds to one serially.
    rows = torch.where(is_unused, torch.arange(rows.shape[1], device=q.device) % len(k), rows)
    k_tile = k[rows]  # [tokens, width, dim]
    scores = wide_bmm(q, k_tile.mT).mul_(scale)  # [tokens, heads, width]
    total = scores.masked_fill_(is_unused[:, None], -torch.inf).logsumexp(2, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks[:, None])
    probabilities = scores.sub_(total).exp_()
    score_grad = wide_bmm(grad, k_tile[..., :rank].mT)
    mean = (score_grad * probabilities).sum(2, keepdim=True)
    score_grad = score_grad.sub_(mean).mul_(probabilities).mul_(scale).to(q.dtype)
    torch.bmm(score_grad, k_tile, out=q_grad)
    tile_grad = wide_bmm(score_grad.mT, q)
    tile_grad[..., :rank] += wide_bmm(probabilities.to(q.dtype).mT, grad)
    add_rows(k_grad, rows.flatten(), tile_grad.flatten(0, 1))
    return total[..., 0], mean[..., 0]


def _slab_function(q: Tensor) -> tuple[Callable[..., tuple[Tensor, Tensor]], int]:
    """Return what computes a slab's gradients, and the slab's size."""
    if q.is_cuda:
        from deepseek_det_kernels.training import listed_attention as kernels

        if kernels.suits_kernels(q):
            return kernels.add_gradients, KERNEL_SLAB
    return _add_gradients, SLAB


def listed_key_gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    list_keys: Callable[[slice], tuple[Tensor, Tensor]],
    scale: float,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of the queries, of the keys [rows, dim] and of the sinks.

    A key's first columns are its value. `list_keys` gives some tokens' rows of k [tokens, width],
    and which of them are unused.
    """
    width = list_keys(slice(1))[0].shape[1]
    q_grad = q.new_empty(q.shape)
    k_grad = k.new_zeros(k.shape, dtype=torch.float32)
    sink_grad = None if sinks is None else torch.zeros_like(sinks)
    add_gradients, slab = _slab_function(q)
    size = max(slab // (width * max(q.shape[1:])), 1)
    for start in range(0, len(q), size):
        own = slice(start, start + size)
        out = q_grad[own], k_grad
        total, mean = add_gradients(grad[own], q[own], k, list_keys(own), scale, sinks, out)
        if sinks is not None and sink_grad is not None:
            sink_grad -= ((sinks - total).exp() * mean).sum(0)
    return q_grad, k_grad, sink_grad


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
        ctx.save_for_backward(q, q_rot, keys, values, chosen)
        ctx.packed = packed
        ctx.scale = scale
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_no_past(ctx.packed.past)
        q, q_rot, keys, values, chosen = ctx.saved_tensors
        operands = paged_operands(q, q_rot, keys, values, None, ctx.scale, window=0)
        whole_q, whole_k = concatenated(operands)
        columns = torch.arange(chosen.shape[1], device=q.device)

        def list_keys(own: slice) -> tuple[Tensor, Tensor]:
            return chosen[own], columns > ctx.packed.positions[own, None]

        q_grad, k_grad, _ = listed_key_gradients(grad, whole_q, whole_k[:, 0], list_keys, ctx.scale)
        dims = [q.shape[2], q_rot.shape[2]]
        latent_grad, rotary_grad = k_grad[:, None].split(dims, 2)
        return None, None, None, None, *q_grad.split(dims, 2), rotary_grad, latent_grad
