"""Gets the queries ready. Reduction order: a head's squares are summed by `row_sums`."""

import triton
import triton.language as tl
from torch import Tensor

from ..compressed_format import CompressedLayer, Places
from ..launch import ceil_div, launch, power_of_two
from ..primitives import await_inputs
from .rows import (
    FP4,
    FP4_RUN,
    PLACE_FIELDS,
    POSITION,
    encoded,
    from_fp4,
    hadamard,
    powers,
    rotated,
    rounded,
    unit_rows,
)

# They move no bit.
HEADS_PER_PROGRAM = 8
WARPS = 4


@triton.jit
def _query_kernel(
    q_ptr: tl.tensor,
    out_ptr: tl.tensor,
    index_ptr: tl.tensor,
    index_out_ptr: tl.tensor,
    places_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    q_token: int,
    index_token: int,
    eps: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    INDEX_DIM: tl.constexpr,
    ROPE: tl.constexpr,
    NORMALIZES: tl.constexpr,
    ROUNDS: tl.constexpr,
    HADAMARD: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(places_ptr + token * PLACE_FIELDS + POSITION)
    first = tl.program_id(1) * BLOCK_H
    lanes = tl.arange(0, BLOCK_H)[:, None]
    if first < HEADS:
        dims = tl.arange(0, BLOCK)[None, :]
        cells = (first + lanes) * DIM + dims
        live = (first + lanes < HEADS) & (dims < DIM)
        q = tl.load(q_ptr + token * q_token + cells, live, 0.0).to(tl.float32)
        if NORMALIZES:
            q = rounded(unit_rows(q, eps, DIM), dtype)
        q = rotated(q, angles_ptr, position, DIM, ROPE)
        tl.store(out_ptr + token * (HEADS * DIM) + cells, q, live)
    elif index_ptr is not None:
        heads = first - (HEADS + BLOCK_H - 1) // BLOCK_H * BLOCK_H + lanes
        columns = tl.arange(0, INDEX_BLOCK)[None, :]
        offsets = heads * INDEX_DIM + columns
        is_real = (heads < INDEX_HEADS) & (columns < INDEX_DIM)
        x = tl.load(index_ptr + token * index_token + offsets, is_real, 0.0).to(tl.float32)
        x = rotated(x, angles_ptr, position, INDEX_DIM, ROPE)
        if ROUNDS:
            x = rounded(x, dtype)
            if HADAMARD:
                x = rounded(hadamard(x), dtype)
            codes, scales = encoded(tl.reshape(x, (BLOCK_H * INDEX_BLOCK // FP4_RUN, FP4_RUN)), FP4)
            x = tl.reshape(from_fp4(codes) * powers(scales)[:, None], (BLOCK_H, INDEX_BLOCK))
        tl.store(index_out_ptr + token * (INDEX_HEADS * INDEX_DIM) + offsets, x, is_real)


def rotate_queries(
    q: Tensor, index_q: Tensor | None, layer: CompressedLayer, places: Places
) -> tuple[Tensor, Tensor | None]:
    """Rotate q [tokens, heads, dim], after V4's norm. Rotate and round the indexer's queries."""
    tokens, heads, dim = q.shape
    index_heads, index_dim = (0, 0) if index_q is None else index_q.shape[1:]
    out = q.new_empty(q.shape)
    index_out = None if index_q is None else q.new_empty(index_q.shape)
    launch(
        _query_kernel,
        (tokens, ceil_div(heads, HEADS_PER_PROGRAM) + ceil_div(index_heads, HEADS_PER_PROGRAM)),
        q,
        out,
        index_q,
        index_out,
        places.tokens,
        layer.angles,
        q.stride(0),
        0 if index_q is None else index_q.stride(0),
        layer.eps,
        heads,
        dim,
        index_heads,
        index_dim,
        layer.rope_dim,
        layer.normalizes_queries,
        layer.keys.rounding is not None,
        layer.uses_hadamard,
        HEADS_PER_PROGRAM,
        power_of_two(dim),
        power_of_two(index_dim),
        num_warps=WARPS,
    )
    return out, index_out
