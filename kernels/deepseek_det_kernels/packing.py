"""Packs codes into the words of `bit_layouts.py` on a GPU. There is no reduction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch
from .primitives import await_alone

BLOCK = 2048


@triton.jit
def _pack_kernel(
    codes_ptr: tl.tensor,
    tables_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_alone(PDL)
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    codes = tl.load(codes_ptr + places, mask=places < count, other=0)
    words = tl.zeros_like(codes)
    for byte in tl.static_range(4):
        words |= tl.load(tables_ptr + 256 * byte + (codes >> 8 * byte & 255))
    tl.store(out_ptr + places, words, mask=places < count)


def pack_words(codes: Tensor, tables: Tensor, out: Tensor) -> None:
    """Join each four bytes' entries of `tables` [4, 256] into a word of the bytes `out`."""
    is_aligned = codes.is_contiguous() and codes.storage_offset() % 4 == 0
    codes = codes if is_aligned else codes.clone(memory_format=torch.contiguous_format)
    words = codes.view(torch.int32)
    out = out.view(torch.int32)
    launch(_pack_kernel, (ceil_div(out.numel(), BLOCK),), words, tables, out, out.numel(), BLOCK)
