"""Attention's backward pass: the probabilities are recomputed for one slab of queries at a time.

A slab holds the same run of positions from several sequences, so that it makes a few large
products. Its size is bounded, which keeps memory linear in the length. Within a slab no two
sequences share a key, and slabs follow one another, so every sum has one order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det.attention.backend import concatenated
from deepseek_det_kernels.formats import Operands

SLAB = 2**26  # scores at a time
MOST_QUERIES = 512
ALIGNMENT = 16


class PackedSequences(NamedTuple):
    """Longest first. Token t lies in slot t + 1, and slot 0 holds zeros."""

    starts: np.ndarray  # of their tokens
    lengths: np.ndarray
    first_slots: Tensor  # [sequences]
    end_slots: Tensor


class Gradients(NamedTuple):
    q: Tensor  # the rotary part comes last, here and in k
    k: Tensor
    v: Tensor
    sinks: Tensor | None


def wide_bmm(a: Tensor, b: Tensor) -> Tensor:
    """bmm with a float32 result."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return torch.bmm(a.float(), b.float())


def _slabs(
    lengths: np.ndarray, heads: int, dim: int, window: int
) -> Iterator[tuple[slice, range, range]]:
    """Which sequences, their queries' positions, and their keys' positions."""
    longest = int(lengths[0])
    height = (
        -(-max(min(SLAB // (heads * longest), MOST_QUERIES, longest), 1) // ALIGNMENT) * ALIGNMENT
    )
    for start in range(0, longest, height):
        keys = range(
            max(start + 1 - window, 0) // ALIGNMENT * ALIGNMENT if window else 0, start + height
        )
        count = int((lengths > start).sum())
        step = max(SLAB // (heads * height * max(len(keys), dim)), 1)
        for first in range(0, count, step):
            yield slice(first, min(first + step, count)), range(start, keys.stop), keys


def _by_key_head(x: Tensor, rows: Tensor, kv_heads: int) -> Tensor:
    """x [any, heads, dim] at rows [sequences, count],
    as [sequences * kv_heads, count * group, dim].
    """
    picked = x.index_select(0, rows.flatten()).view(*rows.shape, kv_heads, -1)
    return picked.transpose(1, 2).contiguous().view(len(rows) * kv_heads, -1, x.shape[2])


def _by_token(x: Tensor, rows: Tensor) -> Tensor:
    """The inverse: [sequences * count, heads, dim]."""
    return (
        x.view(len(rows), len(x) // len(rows), rows.shape[1], -1)
        .transpose(1, 2)
        .reshape(rows.numel(), -1, x.shape[2])
    )


def attention_gradients(
    grad: Tensor, out: Tensor, operands: Operands, sequences: PackedSequences
) -> Gradients:
    q, k = concatenated(operands)
    v = operands.v
    scale = operands.scale
    window = operands.window
    heads = q.shape[1]
    kv_heads = k.shape[1]
    # Each row's mean of the probabilities' gradients.
    drift = (grad * out).sum(2, keepdim=True, dtype=torch.float32)
    # Queries and keys past a sequence's end get slot 0, whose gradients mean nothing.
    q_grad = q.new_empty(len(q) + 1, *q.shape[1:])
    k_grad, v_grad = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
    sink_grad = drift.new_zeros(heads)
    for which, queries, keys in _slabs(sequences.lengths, heads, q.shape[2], window):
        positions = torch.arange(keys.start, keys.stop, device=q.device)
        slots = sequences.first_slots[which, None] + positions
        slots = slots.masked_fill_(slots >= sequences.end_slots[which, None], 0)
        own_slots = slots[:, -len(queries) :]
        tokens = (own_slots - 1).clamp_(min=0)
        q_tile, grad_tile, drift_tile = (
            _by_key_head(x, tokens, kv_heads) for x in (q, grad, drift)
        )
        k_tile, v_tile = (_by_key_head(x, slots, kv_heads) for x in (k, v))

        distance = positions[-len(queries) :, None, None] - positions  # [queries, 1, keys]
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        scores = wide_bmm(q_tile, k_tile.mT)
        by_query = scores.view(len(scores), len(queries), -1, len(keys))
        torch.add(torch.where(hidden, -torch.inf, 0.0).float(), by_query, alpha=scale, out=by_query)
        if sequences.lengths[which.stop - 1] < queries.stop:
            for tile in (grad_tile, drift_tile):
                tile.view(len(slots), kv_heads, len(queries), -1).masked_fill_(
                    (own_slots == 0)[:, None, :, None], 0
                )
        probabilities = scores.softmax(2)
        if operands.sinks is not None:
            sinks = _by_key_head(
                operands.sinks.float()[None, :, None], torch.zeros_like(tokens), kv_heads
            )
            margin = scores.logsumexp(2, keepdim=True) - sinks
            probabilities *= margin.sigmoid()
            sink_grad -= _by_token((-margin).sigmoid() * drift_tile, tokens).sum((0, 2))
        probabilities = probabilities.to(q.dtype)
        del scores, by_query

        score_grad = torch.empty_like(probabilities)
        torch.sub(wide_bmm(grad_tile, v_tile.mT), drift_tile, out=score_grad).mul_(probabilities)
        q_grad.index_copy_(
            0, own_slots.flatten(), _by_token(torch.bmm(score_grad, k_tile * scale), tokens)
        )
        k_grad.index_add_(
            0, slots.flatten(), _by_token(wide_bmm(score_grad.mT, q_tile), slots), alpha=scale
        )
        v_grad.index_add_(
            0, slots.flatten(), _by_token(wide_bmm(probabilities.mT, grad_tile), slots)
        )
    return Gradients(q_grad[1:], k_grad, v_grad, None if operands.sinks is None else sink_grad)
