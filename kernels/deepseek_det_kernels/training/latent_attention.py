"""The backward pass of causal MLA in its expanded form, for 16-bit operands.

Reduction order: one program owns a tile of one head's queries, or of its keys, and goes through the
other side's tiles from first to last. Nothing is added atomically, so gradients repeat.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.plan import unroll
from ..launch import chip_of, launch
from ..primitives import await_inputs
from ..transfer import Uploader

OWN_ROWS = 128  # of a program
KEY_STEP = 64
QUERY_STEP = 32
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _tile(
    first_ptr: tl.tensor, rows: tl.tensor, length: tl.tensor, stride: int, DIM: tl.constexpr
) -> tl.tensor:
    pointers = first_ptr + rows[:, None].to(tl.int64) * stride + tl.arange(0, DIM)[None, :]
    return tl.load(pointers, mask=rows[:, None] < length, other=0.0)


@triton.jit
def _store_tile(
    first_ptr: tl.tensor, rows: tl.tensor, length: tl.tensor, stride: int, tile: tl.tensor
) -> None:
    columns = tl.arange(0, tile.shape[1])[None, :]
    pointers = first_ptr + rows[:, None].to(tl.int64) * stride + columns
    tl.store(pointers, tile, mask=rows[:, None] < length)


@triton.jit
def _own_tile(tiles_ptr: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first token and the length of this program's sequence, and its own first position."""
    entry = tiles_ptr + 3 * tl.program_id(0)
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2) * ROWS


@triton.jit(do_not_specialize=["tokens"])
def _query_kernel(
    q_ptr: tl.tensor,
    q_rot_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    k_rot_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    notes_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_grad_ptr: tl.tensor,
    q_rot_grad_ptr: tl.tensor,
    tokens: int,
    scale: float,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Also notes each query's log2 of its softmax's sum, and its mean of the weights' gradients."""
    HEADS: tl.constexpr = SHAPE[0]
    DIM: tl.constexpr = SHAPE[1]
    ROT: tl.constexpr = SHAPE[2]
    V_DIM: tl.constexpr = SHAPE[3]
    KV_ROW: tl.constexpr = HEADS * (DIM + V_DIM)
    await_inputs(PDL)
    first, length, top = _own_tile(tiles_ptr, ROWS)
    head = tl.program_id(1)
    at = first * HEADS + head
    kv_ptr += at * (DIM + V_DIM)
    k_rot_ptr += first * ROT
    notes_ptr += head.to(tl.int64) * 2 * tokens + first
    rows = top + tl.arange(0, ROWS)
    stop = tl.minimum(top + ROWS, length)
    factor = scale * LOG2_E
    q = _tile(q_ptr + at * DIM, rows, length, HEADS * DIM, DIM)
    q_rot = _tile(q_rot_ptr + at * ROT, rows, length, HEADS * ROT, ROT)

    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, stop, STEP):
        keys = start + tl.arange(0, STEP)
        scores = tl.dot(q, _tile(kv_ptr, keys, length, KV_ROW, DIM).T)
        scores = tl.dot(q_rot, _tile(k_rot_ptr, keys, length, ROT, ROT).T, scores)
        scores = tl.where(keys[None, :] <= rows[:, None], scores * factor, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        total = total * tl.exp2(peak - higher) + tl.sum(tl.exp2(scores - higher[:, None]), 1)
        peak = higher
    log_total = peak + tl.log2(total)
    grad = _tile(grad_ptr + at * V_DIM, rows, length, HEADS * V_DIM, V_DIM)
    out = _tile(out_ptr + at * V_DIM, rows, length, HEADS * V_DIM, V_DIM)
    mean = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(notes_ptr + rows, log_total, mask=rows < length)
    tl.store(notes_ptr + tokens + rows, mean, mask=rows < length)

    q_grad = tl.zeros((ROWS, DIM), tl.float32)
    q_rot_grad = tl.zeros((ROWS, ROT), tl.float32)
    for start in range(0, stop, STEP):
        keys = start + tl.arange(0, STEP)
        k = _tile(kv_ptr, keys, length, KV_ROW, DIM)
        k_rot = _tile(k_rot_ptr, keys, length, ROT, ROT)
        v = _tile(kv_ptr + DIM, keys, length, KV_ROW, V_DIM)
        scores = tl.dot(q_rot, k_rot.T, tl.dot(q, k.T))
        weights = tl.exp2(tl.fma(scores, factor, -log_total[:, None]))
        weights = tl.where(keys[None, :] <= rows[:, None], weights, 0.0)
        score_grad = (weights * (tl.dot(grad, v.T) - mean[:, None])).to(k.dtype)
        q_grad = tl.dot(score_grad, k, q_grad)
        q_rot_grad = tl.dot(score_grad, k_rot, q_rot_grad)
    _store_tile(q_grad_ptr + at * DIM, rows, length, HEADS * DIM, q_grad * scale)
    _store_tile(q_rot_grad_ptr + at * ROT, rows, length, HEADS * ROT, q_rot_grad * scale)


@triton.jit(do_not_specialize=["tokens"])
def _key_kernel(
    q_ptr: tl.tensor,
    q_rot_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    k_rot_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    notes_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    kv_grad_ptr: tl.tensor,
    k_rot_grad_ptr: tl.tensor,
    tokens: int,
    scale: float,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = SHAPE[0]
    DIM: tl.constexpr = SHAPE[1]
    ROT: tl.constexpr = SHAPE[2]
    V_DIM: tl.constexpr = SHAPE[3]
    KV_ROW: tl.constexpr = HEADS * (DIM + V_DIM)
    await_inputs(PDL)
    first, length, top = _own_tile(tiles_ptr, ROWS)
    head = tl.program_id(1)
    at = first * HEADS + head
    notes_ptr += head.to(tl.int64) * 2 * tokens + first
    keys = top + tl.arange(0, ROWS)
    factor = scale * LOG2_E
    k = _tile(kv_ptr + at * (DIM + V_DIM), keys, length, KV_ROW, DIM)
    v = _tile(kv_ptr + at * (DIM + V_DIM) + DIM, keys, length, KV_ROW, V_DIM)
    k_rot = _tile(k_rot_ptr + first * ROT, keys, length, ROT, ROT)

    k_grad = tl.zeros((ROWS, DIM), tl.float32)
    k_rot_grad = tl.zeros((ROWS, ROT), tl.float32)
    v_grad = tl.zeros((ROWS, V_DIM), tl.float32)
    for start in range(top, length, STEP):
        rows = start + tl.arange(0, STEP)
        q = _tile(q_ptr + at * DIM, rows, length, HEADS * DIM, DIM)
        q_rot = _tile(q_rot_ptr + at * ROT, rows, length, HEADS * ROT, ROT)
        grad = _tile(grad_ptr + at * V_DIM, rows, length, HEADS * V_DIM, V_DIM)
        log_total = tl.load(notes_ptr + rows, mask=rows < length, other=0.0)
        mean = tl.load(notes_ptr + tokens + rows, mask=rows < length, other=0.0)
        scores = tl.dot(k_rot, q_rot.T, tl.dot(k, q.T))  # [keys, queries]
        weights = tl.exp2(tl.fma(scores, factor, -log_total[None, :]))
        weights = tl.where(keys[:, None] <= rows[None, :], weights, 0.0)
        v_grad = tl.dot(weights.to(k.dtype), grad, v_grad)
        score_grad = (weights * (tl.dot(v, grad.T) - mean[None, :])).to(k.dtype)
        k_grad = tl.dot(score_grad, q, k_grad)
        k_rot_grad = tl.dot(score_grad, q_rot, k_rot_grad)
    _store_tile(kv_grad_ptr + at * (DIM + V_DIM), keys, length, KV_ROW, k_grad * scale)
    _store_tile(kv_grad_ptr + at * (DIM + V_DIM) + DIM, keys, length, KV_ROW, v_grad)
    _store_tile(k_rot_grad_ptr + at * ROT, keys, length, HEADS * ROT, k_rot_grad * scale)


def suits_kernels(q: Tensor, q_rot: Tensor, out: Tensor) -> bool:
    """The tiles are sized for Hopper's shared memory and for DeepSeek's heads."""
    dims = q.shape[2], 2 * q_rot.shape[2], out.shape[2]
    return chip_of(q.device).is_hopper and q.itemsize == 2 and {*dims} <= {32, 64, 128}


def expanded_gradients(
    grad: Tensor,
    out: Tensor,
    operands: tuple[Tensor, Tensor, Tensor, Tensor],
    scale: float,
    starts: np.ndarray,
    lengths: np.ndarray,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of the operands: q, q_rot, kv and k_rot, each [tokens, heads, dim].

    A head's row of kv is its key and then its value. k_rot has one head, which all share.
    """
    q, q_rot, kv, k_rot, grad, out = (x.contiguous() for x in (*operands, grad, out))
    tokens, heads, dim = q.shape
    owners, steps = unroll(-(-lengths // OWN_ROWS))
    (tiles,) = Uploader(q.device)(np.stack([starts[owners], lengths[owners], steps], 1))
    notes = q.new_empty(heads, 2, tokens, dtype=torch.float32)
    q_grad, q_rot_grad, kv_grad, k_rot_grad = map(torch.empty_like, (q, q_rot, kv, q_rot))
    inputs = q, q_rot, kv, k_rot, grad, notes, tiles
    sizes = tokens, scale, (heads, dim, q_rot.shape[2], out.shape[2]), OWN_ROWS
    grid = len(tiles), heads
    options = {"num_warps": 8, "num_stages": 3}
    launch(_query_kernel, grid, *inputs, out, q_grad, q_rot_grad, *sizes, KEY_STEP, **options)
    launch(_key_kernel, grid, *inputs, kv_grad, k_rot_grad, *sizes, QUERY_STEP, **options)
    return q_grad, q_rot_grad, kv_grad, k_rot_grad.sum(1, keepdim=True)
