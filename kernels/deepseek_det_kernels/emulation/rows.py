"""Norms, activations and gates, which each work on one token's row.

Reduction order: every sum over a row is a `tree_sum`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..cpu.activation import gate_and_up
from ..formats import SWIGLU, Activation
from ..launch import power_of_two
from .special import divide, exp, rsqrt, sqrt


def tree_sum(x: Tensor) -> Tensor:
    """Sum the last dimension by adding neighbours, level by level. The dimension is kept."""
    x = pad(x, (0, power_of_two(x.shape[-1]) - x.shape[-1]))
    while x.shape[-1] > 1:
        x = x[..., 0::2] + x[..., 1::2]
    return x


def sum_in_turn(x: Tensor) -> Tensor:
    """Sum the last dimension from the first term to the last. The dimension is kept."""
    return sum(x.split(1, -1), torch.zeros(()))


def four_lane_sum(lanes: Tensor) -> Tensor:
    """The sum of the four threads that share a row of a tensor core's result."""
    return (lanes[..., :1] + lanes[..., 2:3]) + (lanes[..., 1:2] + lanes[..., 3:])


def by_lanes(row: Tensor) -> Tensor:
    """Deal a row's terms to its four threads: thread t gets terms 8 j + 2 t and 8 j + 2 t + 1."""
    padded = pad(row, (0, -row.shape[-1] % 8))
    return padded.unflatten(-1, (-1, 4, 2)).transpose(-3, -2).flatten(-2)


def inverse_root_mean(squares: Tensor, count: int, eps: float) -> Tensor:
    return rsqrt(squares * (1 / count) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * inverse_root_mean(tree_sum(wide * wide), x.shape[-1], eps) * weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    centred = x.float() - tree_sum(x.float()) * (1 / x.shape[-1])
    return (rms_norm(centred, weight, eps) + bias).to(x.dtype)


def sigmoid(x: Tensor) -> Tensor:
    return (1 + exp(-x)).reciprocal()


def activate(gate_up: Tensor, activation: Activation = SWIGLU) -> Tensor:
    gate, up = gate_and_up(gate_up, activation)
    return (divide(gate, 1 + exp(gate * -activation.slope)) * up).to(gate_up.dtype)


def add_memory(
    copies: Tensor, projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float
) -> Tensor:
    """Engram's gate: add a value to each copy of the residual, as far as it matches its key."""
    _, count, hidden = copies.shape
    x = copies.float()
    keys, value = projected.float().unflatten(1, (count + 1, hidden)).split([count, 1], 1)
    factor = inverse_root_mean(tree_sum(x * x), hidden, eps)
    factor *= inverse_root_mean(tree_sum(keys * keys), hidden, eps)
    scores = tree_sum(x * (q_weight.float() * k_weight) * keys) * factor * hidden**-0.5
    roots = sqrt(scores.abs().clamp(min=1e-6))
    return (x + sigmoid(torch.where(scores < 0, -roots, roots)) * value).to(copies.dtype)
