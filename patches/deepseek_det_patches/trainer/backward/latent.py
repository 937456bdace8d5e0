"""Dense MLA in a trainer: the server's absorbed form forward, and the expanded form backward.

The two are one function, but the expanded form's products are a third of the size, and it keeps
no latent for each head.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det.layers.attention import LatentAttention, LatentQueries
from deepseek_det_kernels.formats import Operands

from ..packed_batch import PackedBatch
from .attention import PackedSequences, attention_gradients
from .gradients import backward_pass, check_no_past

Expanded = tuple[Tensor, Tensor, Tensor, Tensor]  # q, q_rot, each head's key and value, k_rot


def expanded_gradients(
    grad: Tensor, out: Tensor, operands: Expanded, scale: float, sequences: PackedSequences
) -> Expanded:
    q, q_rot, kv, k_rot = operands
    if q.is_cuda:
        from deepseek_det_kernels.training import latent_attention as kernels

        if kernels.suits_kernels(q, q_rot, out):
            spans = sequences.starts, sequences.lengths
            return kernels.expanded_gradients(grad, out, operands, scale, *spans)
    dim = q.shape[2]
    kv, k_rot = (F.pad(x, (0, 0, 0, 0, 1, 0)) for x in (kv, k_rot))  # by slot
    by_slot = Operands(q, kv[..., :dim], kv[..., dim:], scale, q_rot, k_rot)
    found = attention_gradients(grad, out, by_slot, sequences)
    kv_grad = torch.cat([found.k[1:, :, :dim], found.v[1:]], 2).to(q.dtype)
    k_rot_grad = found.k[1:, :, dim:].sum(1, keepdim=True)
    return found.q[..., :dim], found.q[..., dim:], kv_grad, k_rot_grad


class _AsExpanded(torch.autograd.Function):
    """Gives `results[0]`, which the absorbed form computed, its gradients."""

    @staticmethod
    def forward(
        ctx: Any, results: list[Tensor], packed: PackedBatch, scale: float, *inputs: Tensor
    ) -> Tensor:
        out = results[0].detach()
        ctx.save_for_backward(out, *inputs)
        ctx.packed = packed
        ctx.scale = scale
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_no_past(ctx.packed.past)
        out, q, q_rot, k_rot, latents, kv_up = ctx.saved_tensors
        latents = latents[:, 0]
        matrix = kv_up.flatten(0, 1)
        kv = F.linear(latents, matrix).unflatten(1, kv_up.shape[:2])
        q_grad, q_rot_grad, kv_grad, k_rot_grad = expanded_gradients(
            grad, out, (q, q_rot, kv, k_rot), ctx.scale, ctx.packed.sequences
        )
        kv_grad = kv_grad.flatten(1)
        latent_grad = (kv_grad @ matrix)[:, None]
        up_grad = (kv_grad.T @ latents).view(kv_up.shape) if ctx.needs_input_grad[-1] else None
        return None, None, None, q_grad, q_rot_grad, k_rot_grad, latent_grad, up_grad


class TrainedLatentAttention(LatentAttention):
    def attend(self, step: Any, queries: LatentQueries) -> Tensor:
        if self.is_sparse:  # its keys differ from token to token, so it stays absorbed
            return super().attend(step, queries)
        with torch.no_grad():
            out = super().attend(step, queries)
        inputs = queries.q_nope, queries.q_pe, step.keys[1:], step.values[1:], self.kv_up
        return _AsExpanded.apply([out], step.packed, self.scale, *inputs)
