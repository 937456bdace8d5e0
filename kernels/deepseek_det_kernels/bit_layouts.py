"""Where the bits of FP4 and FP8 weights lie in memory, so that few instructions widen them.

An int32 holds pairs of neighbouring codes, one of each pair in each of its halves. A few shifts and
masks move a pair to the signs and the low exponent bits of two bfloat16 numbers, which are then too
small by a fixed power of two. `widening.py` has those operations.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor


class BitLayout(NamedTuple):
    """For each pair of a word: the places in a half of a code's bits, from its lowest bit up."""

    places: tuple[tuple[int, ...], ...]
    values: tuple[float, ...]  # of each code

    @property
    def code_bits(self) -> int:
        return len(self.places[0])


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist()
FP4_LAYOUT = BitLayout(
    places=((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)),
    values=(*_E2M1, *(-value for value in _E2M1)),
)
FP8_LAYOUT = BitLayout(
    places=((4, 5, 6, 7, 8, 9, 10, 15), (0, 1, 2, 3, 12, 13, 14, 11)), values=tuple(_E4M3)
)


@functools.cache
def _byte_words(layout: BitLayout, device: torch.device) -> Tensor:
    """[4, 256]: the bits of the word that each of its four published bytes sets."""
    targets = [place + half for places in layout.places for half in (0, 16) for place in places]
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return (bits << torch.tensor(targets).view(4, 1, 8)).sum(2).int().to(device)


@functools.cache
def _half_values(layout: BitLayout, device: torch.device) -> Tensor:
    """[65536, pairs]: the values of the codes in a half."""
    bits = torch.arange(2**16)[:, None, None] >> torch.tensor(layout.places) & 1
    codes = (bits << torch.arange(layout.code_bits)).sum(2)
    return torch.tensor(layout.values, dtype=torch.float32)[codes].to(device)


def packed(codes: Tensor, layout: BitLayout, out: Tensor | None = None) -> Tensor:
    """Lay out bytes of codes as they are published, with the low bits first.

    `out` takes them, and must be contiguous.
    """
    out = codes.new_empty(codes.shape) if out is None else out
    tables = _byte_words(layout, codes.device)
    if codes.is_cuda:
        from .packing import pack_words  # imports Triton

        with torch.cuda.device(codes.device):  # the loader's threads have no current one
            pack_words(codes, tables, out)
        return out
    first, *others = (
        table[own.int()]
        for table, own in zip(tables, codes.unflatten(-1, (-1, 4)).unbind(-1), strict=True)
    )
    return out.copy_(functools.reduce(Tensor.bitwise_or_, others, first).view(torch.uint8))


def unpacked_values(stored: Tensor, layout: BitLayout) -> Tensor:
    """The float32 values of `packed` bytes."""
    halves = stored.view(torch.uint16).int().unflatten(-1, (-1, 2))
    return torch.embedding(_half_values(layout, stored.device), halves).mT.flatten(-3)
