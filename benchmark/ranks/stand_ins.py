"""Stand-ins for the other ranks and, on a CPU, for the products. Both count what they are given."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deepseek_det.distributed.layout import Layout
from deepseek_det.distributed.sharded import Sharded
from deepseek_det.layers.ops import Ops
from deepseek_det.models.model import Model
from deepseek_det_kernels.weight_formats import (
    Fp8Rows,
    Fp8Weight,
    Rows,
    Weight,
    tensors_of,
)


class LocalChannel:
    """A channel on which every other rank seems to send what this one does."""

    def __init__(self, size: int, counts: Counter) -> None:
        self.size = size
        self._counts = counts

    def stacked(self, x: Tensor) -> Tensor:
        self._counts.update(collectives=1, received=x.nbytes * (self.size - 1))
        return x.expand(self.size, *x.shape).contiguous()

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self._counts.update(collectives=1, received=sum(received[1:]) * x.itemsize)
        out = x.new_empty(sum(received))
        copied = min(x.numel(), len(out))
        out[:copied] = x.flatten()[:copied]
        if copied < len(out):
            out[copied:] = 0
        return out


def rank_0_of(layout: Layout, counts: Counter) -> Sharded:
    return Sharded(layout, 0, lambda member: LocalChannel(member.size, counts))


def route_evenly(model: Model) -> None:
    """Clear the routers' random biases, which would send most tokens to a few experts."""
    for layer in model.decoder.layers:
        if (bias := getattr(layer.mlp, "choice_bias", None)) is not None:
            bias.zero_()


def counting_products(ops: Ops, counts: Counter) -> Ops:
    """Replace the products by noise of the right shape, and count their bytes and operations.

    No weight is read, so a published model's need not be filled. The noise routes tokens evenly.
    """

    def count(weight: Weight, rows: int, share_read: float) -> None:
        size = sum(tensor.nbytes for tensor in tensors_of(weight))
        counts.update(read=size * share_read, operations=2 * rows * weight.shape[-2:].numel())

    def linear(x: Rows, weight: Weight, bias: Any = None, out_dtype: Any = None) -> Tensor:
        count(weight, len(x), 1)
        return torch.rand(len(x), weight.shape[0], dtype=out_dtype or x.dtype)

    def group_linear(x: Tensor, weight: Weight) -> Tensor:
        count(weight, x.shape[:2].numel(), 1)
        return x.new_zeros(*x.shape[:2], weight.shape[1])

    def expert_linear(
        x: Rows, weight: Weight, groups: Any, activation: Any = None, bias: Any = None
    ) -> Tensor:
        experts, width, _ = weight.shape
        loads = [len(picks) for picks in groups[:experts]]  # a further group is other ranks' picks
        count(weight, sum(loads), sum(map(bool, loads)) / experts)
        return torch.zeros(sum(map(len, groups)), width // (2 if activation else 1), dtype=x.dtype)

    def quantize_for(weight: Weight, x: Tensor) -> Rows:
        if not isinstance(weight, Fp8Weight):
            return x
        run = -(-weight.shape[-1] // weight.scales.shape[-1])
        if x.shape[-1] % run:
            return x
        x = x.flatten(1)
        values = torch.zeros(x.shape, dtype=torch.float8_e4m3fn)
        return Fp8Rows(values, torch.ones(len(x), x.shape[1] // run), x.dtype)

    return replace(
        ops,
        linear=linear,
        group_linear=group_linear,
        expert_linear=expert_linear,
        quantize_for=quantize_for,
    )
