"""RoPE and the write to the KV cache.

As in the Triton kernel, a bad value is stored as zeros with a NaN key.
"""

import math

import torch
from torch import Tensor

from ..formats import Rotary
from .norm import RmsNorm, rms_norm


def rotate(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    cos, sin = rotary.table.index_select(0, positions)[:, None].chunk(2, -1)  # [tokens, 1, dim / 2]
    wide = x.float()
    first, second = (wide[..., 0::2], wide[..., 1::2]) if rotary.interleaved else wide.chunk(2, -1)
    pair = (first * cos - second * sin, second * cos + first * sin)
    return torch.stack(pair, -1 if rotary.interleaved else -2).flatten(-2).to(x.dtype)


def rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotary: Rotary,
    positions: Tensor,
    slots: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    v_norm: Tensor | None = None,
    eps: float = 0.0,
    *,
    rms_norm: RmsNorm = rms_norm,
) -> Tensor:
    if v_norm is not None:
        v = rms_norm(v, v_norm, eps)
    q, k = rotate(torch.cat([q, k], 1), rotary, positions).split([q.shape[1], k.shape[1]], 1)
    if not math.isfinite(v.sum()):  # quick, and wrong only on the safe side
        spoiled = ~v.isfinite()
        k = k.masked_fill(spoiled.any(-1, keepdim=True), torch.nan)
        v = v.masked_fill(spoiled, 0)
    k_cache[slots] = k
    v_cache[slots] = v
    return q
