"""Products whose operands come through Hopper's copy engine (TMA),
which spares the threads all address arithmetic.

Reduction order: `matmul.py`'s, and the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..launch import ceil_div, chip_of, launch
from ..primitives import await_inputs, tile_corner
from .tiles import Tile


@triton.jit(do_not_specialize=["batches", "height"])
def _tma_matmul_kernel(
    a_tiles: tl.tensor,
    b_tiles: tl.tensor,
    bias_ptr: tl.tensor,
    out_tiles: tl.tensor,
    batches: int,
    height: int,
    width: int,
    depth: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    B_ALONG_K: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tiles = tl.cdiv(height, BLOCK_M) * tl.cdiv(width, BLOCK_N)
    await_inputs(PDL)
    # Counted apart, so that the next tile's loads can run ahead.
    stored = tl.program_id(0) - tl.num_programs(0)
    for index in tl.range(
        tl.program_id(0), batches * tiles, tl.num_programs(0), flatten=PERSISTENT
    ):
        batch = index // tiles
        top, left = tile_corner(index % tiles, height, width, BLOCK_M, BLOCK_N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(depth, BLOCK_K)):
            a = a_tiles.load([batch, top, step * BLOCK_K]).reshape(BLOCK_M, BLOCK_K)
            if B_ALONG_K:
                b = b_tiles.load([batch, left, step * BLOCK_K]).reshape(BLOCK_N, BLOCK_K).T
            else:
                b = b_tiles.load([batch, step * BLOCK_K, left]).reshape(BLOCK_K, BLOCK_N)
            total = tl.dot(a, b, total)
        stored += tl.num_programs(0)
        top, left = tile_corner(stored % tiles, height, width, BLOCK_M, BLOCK_N)
        if bias_ptr is not None:
            total += tl.load(bias_ptr + (left + tl.arange(0, BLOCK_N)) % width).to(tl.float32)[
                None, :
            ]
        # In halves, which leaves shared memory for one more stage.
        first, second = tl.split(total.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1))
        out_tiles.store([stored // tiles, top, left], first.to(out_tiles.dtype)[None])
        out_tiles.store(
            [stored // tiles, top, left + BLOCK_N // 2], second.to(out_tiles.dtype)[None]
        )


def fits_tma(x: Tensor) -> bool:
    """The copy engine takes dense rows that start at multiples of 16 bytes."""
    strides = [stride * x.element_size() for stride in x.stride()[:-1]]
    return (
        x.stride(-1) == 1
        and x.numel() > 0
        and all(strides)
        and not any(n % 16 for n in (x.data_ptr(), *strides))
    )


def tiles_of(x: Tensor, *block: int) -> TensorDescriptor:
    """Describes a matrix, or a batch of them, in three dimensions."""
    shape = [1, *x.shape][-3:]
    strides = [x.stride(-2) * x.shape[-2], *x.stride()][-3:]
    return TensorDescriptor(x, shape, strides, [1, *block][-3:])


def tma_matmul(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, tile: Tile) -> None:
    batch, height, depth = (1, *a.shape)[-3:]
    width = b.shape[-1]
    along_k = b.stride(-1) != 1
    b_tiles = (
        tiles_of(b.mT, tile.columns, tile.depth)
        if along_k
        else tiles_of(b, tile.depth, tile.columns)
    )
    programs = batch * ceil_div(height, tile.rows) * ceil_div(width, tile.columns)
    if tile.persistent:
        programs = min(programs, tile.persistent * chip_of(a.device).processors)
    launch(
        _tma_matmul_kernel,
        (programs,),
        tiles_of(a, tile.rows, tile.depth),
        b_tiles,
        bias,
        tiles_of(out, tile.rows, tile.columns // 2),
        batch,
        height,
        width,
        depth,
        tile.rows,
        tile.columns,
        tile.depth,
        along_k,
        tile.persistent > 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
