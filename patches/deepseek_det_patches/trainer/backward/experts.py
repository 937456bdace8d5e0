"""The server's router and expert kernels, with gradients.

Picks are gathered and summed, never scattered and added.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det.layers.ops import pick_ops
from deepseek_det_kernels.formats import HashRouting, Mixture, Routes, Routing
from deepseek_det_kernels.weight_formats import Weight

from .gradients import backward_pass, exactly, mixing_gradients

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    # A root's gradient at 0 is infinite.
    "sqrtsoftplus": lambda logits: F.softplus(logits).clamp(min=1e-30).sqrt(),
}


class Picks:
    """Each token's experts [tokens, picks] in one stack,
    and the orders that the two passes want them in.
    """

    def __init__(self, ids: Tensor, experts: int) -> None:
        self.ids = ids
        self.experts = experts
        self.groups = pick_ops(ids.device.type, True).group(ids, experts)

    @functools.cached_property
    def by_expert(self) -> tuple[Tensor, Tensor, Tensor]:
        """The picks' order, its inverse, and where each expert's run ends."""
        ids, order = self.ids.flatten().sort(stable=True)
        experts = torch.arange(self.experts, dtype=ids.dtype, device=ids.device)
        return order, order.argsort(), torch.searchsorted(ids, experts, right=True, out_int32=True)


def has_grouped_kernel(weight: Tensor) -> bool:
    fits = (
        weight.is_cuda
        and weight.dtype == torch.bfloat16
        and weight.shape[1] % 8 == weight.shape[2] % 8 == 0
    )
    return fits and torch.cuda.get_device_capability(weight.device)[0] == 9


def _runs(x: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return x.tensor_split(ends[:-1].tolist())


def _input_gradient(grad: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if has_grouped_kernel(weight):
        return F.grouped_mm(grad, weight, offs=ends)
    return torch.cat([run @ matrix for run, matrix in zip(_runs(grad, ends), weight, strict=True)])


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if has_grouped_kernel(weight):
        return F.grouped_mm(grad.T, x, offs=ends)
    out = weight.new_empty(weight.shape)
    for run, rows, target in zip(_runs(grad, ends), _runs(x, ends), out, strict=True):
        torch.mm(run.T, rows, out=target)
    return out


class DifferentiableExperts(torch.autograd.Function):
    """The forward product is with `served`, which is `weight` itself or its quantized form."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, picks: Picks, served: Weight
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.picks = picks
        return pick_ops(x.device.type, True).expert_linear(x, served, picks.groups, None, bias)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        picks = ctx.picks
        order, inverse, ends = picks.by_expert
        per_row = len(grad) // len(x)
        ordered = grad.index_select(0, order)
        x_grad = None
        weight_grad = None
        bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _input_gradient(ordered, weight, ends).index_select(0, inverse)
            x_grad = x_grad.view(len(x), per_row, -1).sum(1) if per_row > 1 else x_grad
        if ctx.needs_input_grad[1]:
            weight_grad = _weight_gradient(
                ordered, x.index_select(0, order // per_row), weight, ends
            )
        if ctx.needs_input_grad[2]:
            members = picks.ids.flatten() == torch.arange(picks.experts, device=x.device)[:, None]
            bias_grad = members.to(grad.dtype) @ grad
        return x_grad, weight_grad, bias_grad, None, None


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, hashed: HashRouting | None = None
) -> Routes:
    """The choice has no gradient, so `bias` gets none."""
    with torch.no_grad():
        weights, ids, ranked = pick_ops(logits.device.type, True).route(
            logits, bias, routing, hashed
        )
    routed = ids[:, : routing.top_k].long()  # distinct within a row
    times = (hashed.table[hashed.token_ids, :, None] == routed[:, None]).sum(1) if hashed else 1

    def formula(logits: Tensor) -> Tensor:
        picked = _SCORES[routing.scoring](logits).gather(1, routed) * times
        if routing.normalize:
            picked = picked / (picked.sum(1, keepdim=True) + 1e-20)
        return F.pad(picked * routing.scale, (0, routing.shared), value=1.0)

    return Routes(exactly([weights], formula, logits)[0], ids, ranked)


class Combine(torch.autograd.Function):
    """Sums a token's picks. `outputs` holds a tensor [tokens * picks, width] for each stack."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, ids: Tensor, experts: int, *outputs: Tensor) -> Tensor:
        ctx.save_for_backward(weights, *outputs)
        by_token = [part.unflatten(0, (len(weights), -1)) for part in outputs]
        joined = torch.cat(by_token, 1).flatten(0, 1) if len(outputs) > 1 else outputs[0]
        return pick_ops(weights.device.type, True).combine(Mixture(joined, weights, ids, experts))

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, *outputs = ctx.saved_tensors
        by_token = [part.unflatten(0, (len(weights), -1)) for part in outputs]
        shares = weights[..., None].split([part.shape[1] for part in by_token], 1)
        found = [
            mixing_gradients(grad[:, None], *pair) for pair in zip(shares, by_token, strict=True)
        ]
        weight_grad = torch.cat([own[..., 0] for own, _ in found], 1)
        return weight_grad, None, None, *(own.flatten(0, 1) for _, own in found)
