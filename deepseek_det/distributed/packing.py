"""Gathers several tensors in one collective, and quantizes a product's input before it is sent."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from deepseek_det_kernels.weight_formats import Fp8Rows, Rows

# Converts activations to the form that the next product reads, which may have half the bytes.
# It takes [tokens, columns] or [tokens, ranks, columns], and may return its argument.
Encode = Callable[[Tensor], Rows]

FEWEST_ENCODED = 32  # rows. For fewer, the launches that pack them cost more than the bytes save.
# Bytes that arrive, from which rows have a collective to themselves, and are not copied.
FEWEST_APART = 2**24
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Collectives(Protocol):
    """The tensor collectives of one set of ranks."""

    size: int

    def stacked(self, x: Tensor) -> Tensor: ...

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor: ...


def _as_words(parts: Sequence[Tensor]) -> list[Tensor]:
    """View the matrices in the widest type that suits all. Torch copies wide elements faster."""
    parts = [part.contiguous() for part in parts]
    row_bytes = [part.shape[1] * part.itemsize for part in parts]
    size = math.gcd(max(WORDS), *row_bytes, *(x.storage_offset() * x.itemsize for x in parts))
    return [
        part.as_strided([part.numel()], [1]).view(WORDS[size]).view(len(part), width // size)
        for part, width in zip(parts, row_bytes, strict=True)
    ]


def side_by_side(blocks: Tensor) -> Tensor:
    """Join [ranks, tokens, columns] as [tokens, ranks * columns]."""
    (words,) = _as_words([blocks.flatten(0, 1)])
    joined = words.unflatten(0, blocks.shape[:2]).transpose(0, 1).contiguous()
    return joined.view(-1).view(blocks.dtype).view(blocks.shape[1], -1)


def all_gather(channel: Collectives, parts: Sequence[Tensor], members: int) -> list[Tensor]:
    """Gather each of the matrices [tokens, columns] as [groups * tokens, members * columns].

    The channel's ranks form groups of `members` neighbours, which hold columns of the same tokens.
    """
    words = _as_words(parts)
    stacked = channel.stacked(words[0] if len(words) == 1 else torch.cat(words, 1))
    by_token = stacked.unflatten(0, (-1, members)).transpose(1, 2)
    pieces = by_token.split([part.shape[1] for part in words], 3)
    tokens = len(by_token) * len(parts[0])
    return [
        piece.contiguous().view(-1).view(part.dtype).view(tokens, members * part.shape[1])
        for piece, part in zip(pieces, parts, strict=True)
    ]


def gather_input(channel: Collectives | None, x: Tensor, encode: Encode) -> Rows:
    """Join all ranks' columns of a product's input. Without a channel, x is whole."""
    if channel is None:
        return x
    if not 1 < len(x) < FEWEST_ENCODED:
        return gather_encoded(channel, x, encode, channel.size)[0]
    blocks = channel.stacked(x)
    rows = encode(blocks.transpose(0, 1))  # which spares the copy that joins them
    return side_by_side(blocks) if isinstance(rows, Tensor) else rows


def gather_encoded(
    channel: Collectives, x: Tensor, encode: Encode, members: int, beside: Sequence[Tensor] = ()
) -> tuple[Rows, list[Tensor]]:
    """Gather x in its encoded form, and the matrices `beside` it, as `all_gather` does."""
    rows = encode(x) if len(x) >= FEWEST_ENCODED else x
    values, *rest = (
        (rows, *beside) if isinstance(rows, Tensor) else (rows.values, rows.scales, *beside)
    )
    is_large = values.nbytes * channel.size >= FEWEST_APART
    shares = 1
    if is_large and rest:
        if isinstance(rows, Fp8Rows) and members == channel.size:
            shares = members  # the product reads the ranks' columns as they arrive
        (values,) = all_gather(channel, [values], members // shares)
        rest = all_gather(channel, rest, members)
    else:
        values, *rest = all_gather(channel, [values, *rest], members)
    if isinstance(rows, Tensor):
        return values, rest
    return replace(rows, values=values, scales=rest[0], shares=shares), rest[1:]
