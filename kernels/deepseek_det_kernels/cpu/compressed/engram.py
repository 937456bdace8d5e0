"""Engram, V4.1's memory of n-grams. Reduction order: a gate's three sums are `tree_sum`s."""

import torch
from torch import Tensor

from ...compressed_format import MXFP8
from ...formats import History, NgramTable, StepTokens
from ...weight_formats import MX_RUN
from ..minifloats import decode
from ..primitives import tree_sum


def look_up_ngrams(
    table: NgramTable,
    classes: Tensor,
    tokens: StepTokens,
    history: History,
    runs: range,
    dtype: torch.dtype,
) -> Tensor:
    longest = len(table.multipliers)
    positions = tokens.positions[:, None] - torch.arange(longest)
    recent = history.tokens_at(tokens.table_rows[:, None], positions.clamp(min=0))
    hashes = classes[torch.where(positions >= 0, recent, table.pad_id)] * table.multipliers
    for back in range(1, longest):
        hashes[:, back] ^= hashes[:, back - 1]
    by_head = hashes[:, 1:].repeat_interleave(len(table.primes) // (longest - 1), 1)
    rows = table.offsets + by_head % table.primes
    values = table.values[rows]
    if table.scales is not None:
        values = decode(values, table.scales[rows], MXFP8, dtype)
    return values.flatten(1)[:, runs.start * MX_RUN : runs.stop * MX_RUN].contiguous()


def add_memory(
    copies: Tensor, projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float
) -> Tensor:
    _, count, hidden = copies.shape
    x = copies.float()
    keys, value = projected.float().unflatten(1, (count + 1, hidden)).split([count, 1], 1)
    roots = [tree_sum(own * own).div_(hidden).add_(eps).sqrt_() for own in (x, keys)]
    weights = q_weight.float() * k_weight.float()
    scores = tree_sum(x * weights * keys) / (roots[0] * roots[1]) * hidden**-0.5
    sizes = scores.abs().clamp_(min=1e-6).sqrt_()
    gates = 1 / (1 + torch.where(scores < 0, sizes, -sizes).exp_())
    return (x + gates * value).to(copies.dtype)
