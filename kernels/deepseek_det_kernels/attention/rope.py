"""RoPE, fused with the write to the KV cache.

Each pair is rotated in float32 (two rounded products, one sum) and rounded once.
The latent's norm is `norm.py`'s.

Attention multiplies the values of masked keys by zero, so one NaN there would reach the earlier
tokens of its tile. Cached values are therefore always finite: a token with a bad value stores zeros
and marks its key with NaN instead, which reaches exactly the tokens that attend to it.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..formats import Rotary
from ..launch import ceil_div, launch, power_of_two
from ..primitives import await_briefly, is_finite, normalized

HEADS_PER_PROGRAM = 16


@triton.jit
def _factors(
    angles_ptr: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The factors of each dimension's own value, and of its partner's."""
    dims = tl.arange(0, BLOCK)[None, :]
    if INTERLEAVED:
        is_first = dims % 2 == 0
        pair = dims // 2
    else:
        is_first = dims < DIM // 2
        pair = dims % (DIM // 2)
    cos = tl.load(angles_ptr + pair, mask=dims < DIM, other=0.0)
    sin = tl.load(angles_ptr + DIM // 2 + pair, mask=dims < DIM, other=0.0)
    return cos, tl.where(is_first, -sin, sin)


@triton.jit
def _rotated(
    sources: tl.tensor,
    live: tl.tensor,
    factors: tl.tuple,
    DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """The rows that start at `sources`."""
    dims = tl.arange(0, live.shape[1])[None, :]
    own = tl.load(sources + dims, mask=live, other=0.0).to(tl.float32)
    if INTERLEAVED:
        first, second = tl.split(own.reshape(own.shape[0], own.shape[1] // 2, 2))
        other = tl.join(second, first).reshape(own.shape)
    else:
        other = tl.load(sources + (dims + DIM // 2) % DIM, mask=live, other=0.0).to(tl.float32)
    return own * factors[0] + other * factors[1]


@triton.jit
def _store_finite(targets: tl.tensor, values: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Store a vector with zeros for what is not finite, and say whether there was any."""
    values = values.to(targets.dtype.element_ty)
    tl.store(targets, tl.where(is_finite(values), values, tl.zeros_like(values)), mask=live)
    return tl.max((live & ~is_finite(values)).to(tl.int32), 0) > 0


@triton.jit
def _rope_kernel(
    q_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    q_token: int,
    q_head: int,
    k_token: int,
    k_head: int,
    v_token: int,
    v_head: int,
    k_cache_slot: int,
    v_cache_slot: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_V: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    job = tl.program_id(1)
    dims = tl.arange(0, BLOCK)[None, :]
    # Positions, slots and weights are written before the forward pass, so they need no wait.
    angles_ptr = table_ptr + tl.load(positions_ptr + token).to(tl.int64) * DIM
    if job < KV_HEADS:
        slot = tl.load(slots_ptr + token).to(tl.int64)
        v_dims = tl.arange(0, BLOCK_V)
        if norm_ptr is not None:
            weight = tl.load(norm_ptr + v_dims, mask=v_dims < V_DIM, other=0.0)
        factors = _factors(angles_ptr, DIM, BLOCK, INTERLEAVED)
        await_briefly(PDL)
        v_ptrs = v_ptr + token * v_token + job * v_head + v_dims
        v = tl.load(v_ptrs, mask=v_dims < V_DIM, other=0.0).to(tl.float32)
        key = _rotated(
            k_ptr + token * k_token + job * k_head, dims < DIM, factors, DIM, INTERLEAVED
        )
        if norm_ptr is not None:
            v = normalized(v, weight, V_DIM, eps)
        spoiled = _store_finite(
            v_cache_ptr + slot * v_cache_slot + job * V_DIM + v_dims, v, v_dims < V_DIM
        )
        key_ptrs = k_cache_ptr + slot * k_cache_slot + job * DIM + dims
        tl.store(key_ptrs, tl.where(spoiled, float("nan"), key), mask=dims < DIM)
    else:
        heads = (job - KV_HEADS) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        live = (heads < HEADS) & (dims < DIM)
        factors = _factors(angles_ptr, DIM, BLOCK, INTERLEAVED)
        await_briefly(PDL)
        queries = _rotated(
            q_ptr + token * q_token + heads * q_head, live, factors, DIM, INTERLEAVED
        )
        tl.store(q_out_ptr + (token * HEADS + heads) * DIM + dims, queries, mask=live)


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
) -> Tensor:
    """Return q rotated; write k rotated, and v (normalized if `v_norm` is given), to their slots.

    q, k and v are [tokens, heads, dim] and the caches [slots, kv_heads, dim], all dense along dim.
    For MLA, q and k are the rotary parts and v is the latent.
    """
    tokens, heads, dim = q.shape
    _, kv_heads, v_dim = v.shape
    out = q.new_empty(q.shape)
    launch(
        _rope_kernel,
        (tokens, kv_heads + ceil_div(heads, HEADS_PER_PROGRAM)),
        q,
        out,
        k,
        v,
        v_norm,
        k_cache,
        v_cache,
        rotary.table,
        positions,
        slots,
        *q.stride()[:2],
        *k.stride()[:2],
        *v.stride()[:2],
        k_cache.stride(0),
        v_cache.stride(0),
        eps,
        heads,
        kv_heads,
        dim,
        v_dim,
        HEADS_PER_PROGRAM,
        power_of_two(dim),
        power_of_two(v_dim, 2),
        rotary.interleaved,
        num_warps=4,
    )
    return out
