"""Hyper-connections with gradients: the server's kernel gives the values, and formulas the rest."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det.layers.ops import pick_ops
from deepseek_det_kernels.cpu.hyper_connections import JOINING_GATES
from deepseek_det_kernels.formats import HC_COPIES, HiddenState, HyperConnectionWeights

from ..backward.gradients import backward_pass, exactly, mixing_gradients

SQUARE = (HC_COPIES, HC_COPIES)


class _Join(torch.autograd.Function):
    """Gives `results[0]`, the mixed copies plus a block's output, its gradients."""

    @staticmethod
    def forward(
        ctx: Any, results: list[Tensor], copies: Tensor, output: Tensor, gates: Tensor
    ) -> Tensor:
        ctx.save_for_backward(copies, output, gates)
        return results[0].detach()

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        copies, output, gates = ctx.saved_tensors
        flows = gates[:, HC_COPIES:JOINING_GATES].unflatten(1, SQUARE)
        flows_grad, copies_grad = mixing_gradients(grad, flows, copies)
        adding_grad, output_grad = mixing_gradients(
            grad, gates[:, None, :HC_COPIES], output[:, None]
        )
        gates_grad = torch.cat([adding_grad, flows_grad], 1).flatten(1)
        gates_grad = F.pad(gates_grad, (0, gates.shape[1] - JOINING_GATES))
        return None, copies_grad, output_grad[:, 0], gates_grad


class _Weigh(torch.autograd.Function):
    """Sums the copies by their gates, whose gradient stays in float32."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, copies: Tensor) -> Tensor:
        ctx.save_for_backward(gates, copies)
        return (gates[:, None].to(copies.dtype) @ copies)[:, 0]

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gates, copies = ctx.saved_tensors
        gates_grad, copies_grad = mixing_gradients(grad[:, None], gates[..., None], copies)
        return gates_grad[..., 0], copies_grad


def _balanced(logits: Tensor, weights: HyperConnectionWeights) -> Tensor:
    flows = logits.softmax(2) + weights.eps
    for iteration in range(weights.iterations):
        if iteration:
            flows = flows / (flows.sum(2, keepdim=True) + weights.eps)
        flows = flows / (flows.sum(1, keepdim=True) + weights.eps)
    return flows


def _gates(
    weights: HyperConnectionWeights,
    copies: Tensor,
    projection: Tensor,
    bias: Tensor,
    scales: Tensor,
) -> list[Tensor]:
    """Return the gates that read the copies and, except before the head, that add and mix."""
    flat = copies.flatten(1)
    sizes = [HC_COPIES, HC_COPIES, HC_COPIES**2][: len(scales)]
    normed = F.rms_norm(flat, flat.shape[1:], eps=weights.norm_eps)
    products = F.linear(normed, projection.to(normed.dtype)).float()
    parts = zip(products.split(sizes, 1), scales, bias.split(sizes), strict=True)
    reading, *others = (product * scale + offset for product, scale, offset in parts)
    gates = [reading.sigmoid() + weights.eps]
    if others:
        adding, flows = others
        gates += [2 * adding.sigmoid(), _balanced(flows.unflatten(1, SQUARE), weights).flatten(1)]
    return gates


def _read(
    weights: HyperConnectionWeights,
    copies: Tensor,
    earlier_gates: Tensor | None,
    norm: Tensor,
    *learned: Tensor,
) -> tuple[Tensor, ...]:
    """Return a block's input and, except before the head, the gates that it passes on."""
    gates = _gates(weights, copies, *learned) if learned else []
    if not weights.hands_on:
        x = _Weigh.apply(gates[0], copies)
    elif earlier_gates is not None:
        x = _Weigh.apply(earlier_gates[:, JOINING_GATES:], copies)
    else:
        x = copies[:, 0]
    x = F.rms_norm(x, norm.shape, norm.to(x.dtype), weights.norm_eps)
    passed_on = gates[1:] + gates[:1] if weights.hands_on else gates[1:]
    return (x, torch.cat(passed_on, 1)) if passed_on else (x,)


def _with_gradient(joined: Tensor, state: HiddenState) -> Tensor:
    if state.gates is None or state.pending is None:
        return state.residual
    return _Join.apply([joined], state.residual, state.pending, state.gates)


def join_copies(state: HiddenState) -> Tensor:
    with torch.no_grad():
        joined = pick_ops(state.residual.device.type, True).join_copies(state)
    return _with_gradient(joined, state)


def hyper_connect(
    state: HiddenState, weights: HyperConnectionWeights
) -> tuple[Tensor, HiddenState]:
    with torch.no_grad():
        x, after = pick_ops(state.residual.device.type, True).hyper_connect(state, weights)
    copies = _with_gradient(after.residual, state)
    earlier_gates = state.gates if weights.hands_on else None
    learned = [x for x in (weights.projection, weights.bias, weights.scales) if x is not None]
    results = [x] if after.gates is None else [x, after.gates]
    formula = partial(_read, weights)
    x, *gates = exactly(results, formula, copies, earlier_gates, weights.norm, *learned)
    return x, after._replace(residual=copies, gates=gates[0] if gates else None)


def as_handed_on(gates: Tensor) -> Tensor:
    """View V4.1's float32 gates as complex, since FSDP rounds a layer's floating-point inputs."""
    return torch.view_as_complex(gates.unflatten(-1, (-1, 2)))


def as_taken(gates: Tensor) -> Tensor:
    """Undo `as_handed_on`."""
    return torch.view_as_real(gates).flatten(-2)
