"""The `Ops` of a trainer: the server's kernels, each with a backward pass."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det.layers.ops import Ops, pick_ops
from deepseek_det_kernels.cpu.activation import gate_and_up
from deepseek_det_kernels.formats import SWIGLU, Activation, Mixture
from deepseek_det_kernels.weight_formats import Weight

from ..live import QuantizedWeight, Rows, Stack
from . import experts
from .gradients import RmsNorm, add_rows, backward_pass, for_product


class _Linear(torch.autograd.Function):
    """An output's bits do not depend on the columns beside it, so each part writes its own.

    With `served`, the parts' quantized form, the forward product is with that instead.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        out_dtype: torch.dtype | None,
        served: Weight | None,
        *parts: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x, *parts)
        if served is not None:
            return pick_ops(x.device.type, True).linear(x, served, bias, out_dtype)
        widths = [len(part) for part in parts]
        matmul = pick_ops(x.device.type, True).matmul
        out = x.new_empty(*x.shape[:-1], sum(widths), dtype=out_dtype)
        rows = x.flatten(0, -2)
        biases = [None] * len(parts) if bias is None else bias.split(widths)
        for part, own_bias, target in zip(
            parts, biases, out.flatten(0, -2).split(widths, 1), strict=True
        ):
            matmul(rows, part.T, own_bias, out=target)
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *parts = ctx.saved_tensors
        for_x, for_bias, _, _, *for_parts = ctx.needs_input_grad
        rows = for_product(x.flatten(0, -2))
        grad = for_product(grad.to(x.dtype).flatten(0, -2))
        grads = grad.split([len(part) for part in parts], 1)
        x_grad = None
        if for_x:
            x_grad = grads[0] @ for_product(parts[0])
            for own, part in zip(grads[1:], parts[1:], strict=True):
                x_grad.addmm_(own, for_product(part))
            x_grad = x_grad.view(x.shape)
        part_grads = (
            own.T @ rows if wanted else None for own, wanted in zip(grads, for_parts, strict=True)
        )
        return x_grad, grad.sum(0) if for_bias else None, None, None, *part_grads


class _HeadProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor) -> Tensor:
        ctx.save_for_backward(x, matrices)
        out = x.new_empty(*x.shape[:2], matrices.shape[2])
        matmul = pick_ops(
            x.device.type, True
        ).matmul  # an optimizer may still be writing the weights
        matmul(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, matrices = ctx.saved_tensors
        x_grad = pick_ops(x.device.type, False).head_product(grad, matrices.mT)
        return x_grad, torch.bmm(x.permute(1, 2, 0), grad.transpose(0, 1))


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return pick_ops(gate_up.device.type, True).activate(gate_up, activation)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        if grad.is_cuda:
            from deepseek_det_kernels.training.activation import activation_gradient

            return activation_gradient(grad, gate_up, ctx.activation), None
        gate_up = gate_up.detach().requires_grad_()
        with torch.enable_grad():
            gate, up = gate_and_up(gate_up, ctx.activation)
            out = gate * (ctx.activation.slope * gate).sigmoid() * up
        return torch.autograd.grad(out, gate_up, grad)[0], None


class Embedding(torch.autograd.Function):
    """As `F.embedding`, whose own backward may add with atomics on a GPU."""

    @staticmethod
    def forward(
        ctx: Any, token_ids: Tensor, weight: Tensor, padding_idx: int | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(token_ids)
        ctx.shape = weight.shape
        ctx.padding_idx = padding_idx
        return F.embedding(token_ids, weight).to(dtype)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids = ctx.saved_tensors[0].flatten()
        rows = grad.flatten(0, -2).float()
        out = rows.new_zeros(ctx.shape)
        add_rows(out, ids, rows)
        if ctx.padding_idx is not None:
            out[ctx.padding_idx] = 0
        return None, out, None, None


def _group(ids: Tensor, count: int) -> Callable[[int, int], experts.Picks]:
    """The picks among the experts from `first` to `stop`.

    A token takes all the shared ones, and takes them last.
    """

    @functools.cache
    def among(first: int, stop: int) -> experts.Picks:
        own = ids[:, first - stop :] - first if first else ids[:, : ids.shape[1] - (count - stop)]
        return experts.Picks(own.contiguous(), stop - first)

    return among


def _parts(
    weight: QuantizedWeight | Rows | Stack | Tensor,
) -> tuple[tuple[Tensor, ...], tuple[Weight, ...]]:
    """The tensors that get a weight's gradient, and its quantized form if it has one."""
    plain, served = weight if isinstance(weight, QuantizedWeight) else (weight, ())
    return (plain,) if isinstance(plain, Tensor) else plain.parts, served


def _expert_linear(
    x: Tensor | list[Tensor],
    weight: QuantizedWeight | Stack | Tensor,
    groups: Callable[[int, int], experts.Picks],
    activation: Activation | None = None,
    bias: Tensor | None = None,
) -> list[Tensor]:
    """Rows by pick stay apart, a tensor for each part of the stack, until `_combine`."""
    outputs = []
    first = 0
    parts, served = _parts(weight)
    for index, (part, own) in enumerate(zip(parts, served or parts, strict=True)):
        picks = groups(first, first + len(part))
        rows = x if isinstance(x, Tensor) else x[index]
        out = experts.DifferentiableExperts.apply(rows, part, bias, picks, own)
        outputs.append(_activate(out, activation) if activation else out)
        first += len(part)
    return outputs


def _activate(gate_up: Tensor, activation: Activation = SWIGLU) -> Tensor:
    return _Activate.apply(gate_up, activation)


def _combine(mixture: Mixture) -> Tensor:
    outputs, weights, ids, count, shared = mixture
    total = experts.Combine.apply(weights, ids, count, *outputs)
    return total if shared is None else total + shared


def _linear(
    x: Tensor, weight: Any, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    parts, served = _parts(weight)
    return _Linear.apply(x, bias, out_dtype, served[0] if served else None, *parts)


def _group_linear(x: Tensor, weight: QuantizedWeight | Tensor) -> Tensor:
    """The server never quantizes x here, so it has the bits of the dequantized weight."""
    (plain,), _ = _parts(weight)
    return _HeadProduct.apply(x, plain.mT)


def _without_gradient(name: str, *args: Any, **options: Any) -> Any:
    raise NotImplementedError(f"a layer called the operation {name}, which has no backward pass")


@functools.cache
def trainer_ops(device_type: str) -> Ops:
    exact = pick_ops(device_type, True)
    rms_norm = functools.partial(RmsNorm.apply, exact.rms_norm)

    def add_rms_norm(
        x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The server fuses the two, to the same bits."""
        total = residual + x
        return rms_norm(total, weight, eps), total

    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """LayerNorm without a gradient: only the indexer has one, and that is frozen."""
        if torch.is_grad_enabled():
            _without_gradient("layer_norm")
        return exact.layer_norm(x, weight, bias, eps)

    # An operation that is not listed must fail: a bare kernel would cut the graph in silence.
    missing: dict[str, Any] = {
        item.name: functools.partial(_without_gradient, item.name) for item in fields(Ops)
    }
    present: dict[str, Any] = {
        "rms_norm": rms_norm,
        "add_rms_norm": add_rms_norm,
        "layer_norm": layer_norm,
        "linear": _linear,
        "head_product": _HeadProduct.apply,
        "group_linear": _group_linear,
        "activate": _activate,
        "route": experts.route,
        "group": _group,
        "expert_linear": _expert_linear,
        "combine": _combine,
        "takes_mixtures": False,
    }
    return Ops(**missing | present)
