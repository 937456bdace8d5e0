"""How a weight in each format is allocated, and filled from a checkpoint's tensors.

Each format's product is in `deepseek_det_kernels`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from deepseek_det_kernels.weight_formats import (
    FP8_BLOCK,
    LARGEST_MXFP8_SCALE,
    MX_RUN,
    Fp4Weight,
    Fp8Weight,
    Mxfp8Weight,
    Weight,
)

from ..errors import StartupError
from .host_memory import HostMemory
from .names import SCALES
from .sources import Source

HOST_SLAB_ROWS = 2**18  # read at a time


@functools.lru_cache(2**12)  # an update reads the same few shapes many thousand times
def _ranges(shape: tuple[int, ...], *parts: range | None) -> tuple[range, ...]:
    return tuple(part or range(size) for part, size in zip((*parts, None), shape, strict=False))


@functools.lru_cache(2**12)
def _index(shape: tuple[int, ...], ranges: tuple[range, ...]) -> tuple[slice, ...]:
    """Return the slices of a tensor of this shape, or none for all of it."""
    if tuple(map(len, ranges)) == shape:
        return ()
    return tuple(slice(part.start, part.stop) for part in ranges)


class Piece(NamedTuple):
    """Part of a checkpoint tensor. None stands for all rows or columns."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    third: range | None = None  # of a tensor with more than two dimensions

    @property
    def ranges(self) -> tuple[range, ...]:
        return _ranges(self.shape, self.rows, self.columns, self.third)

    def read(self, source: Source) -> Tensor:
        return source.read(self.name, self.shape, _index(self.shape, self.ranges))


class Placement(NamedTuple):
    piece: Piece
    format: "Dense | BlockFp8 | HostRows"
    target: Any  # a view of the weight, which is filled in place; None if other ranks hold it


class WeightFormat(Protocol):
    def allocate(
        self, pieces: Sequence[Piece], device: torch.device
    ) -> tuple[Weight, list[Placement]]:
        """An unfilled weight that stacks the pieces by rows, and where each stored tensor goes."""


def scales_shape(shape: tuple[int, ...], block: int = FP8_BLOCK) -> tuple[int, ...]:
    return tuple(-(-size // block) for size in shape)


def _stored_problem(source: Source, piece: Piece, block: int) -> str | None:
    """What is wrong with the stored tensor, or with its scales if it is FP8."""
    name = piece.name
    if problem := source.problem(name, piece.shape):
        return f"{name} {problem}"
    if source.is_fp8(name):
        problem = source.problem(name + SCALES, scales_shape(piece.shape, block))
    return f"{name}{SCALES} {problem}" if problem else None


def _all_scales(source: Source, piece: Piece, block: int) -> Tensor:
    shape = scales_shape(piece.shape, block)
    return source.read(piece.name + SCALES, shape, ()).float()


def _fp8_scales(
    source: Source, piece: Piece, block: int, steps: tuple[int, int], target: Tensor
) -> Tensor:
    """The scale of every so many rows and columns of an FP8 piece, on the target's device."""
    scales = _all_scales(source, piece, block).to(target.device)
    for dim, (part, step) in enumerate(zip(piece.ranges, steps, strict=True)):
        if step != block:
            places = torch.arange(part.start, part.stop, step, device=target.device)
            scales = scales.index_select(dim, places // block)
        elif len(part) < piece.shape[dim]:
            scales = scales.narrow(dim, part.start // block, len(part[::step]))
    return scales


@dataclass(frozen=True)
class Dense:
    """A plain tensor. One that is stored in FP8 is dequantized as it loads."""

    dtype: torch.dtype
    block: int = FP8_BLOCK  # of the stored scales

    def allocate(
        self, pieces: Sequence[Piece], device: torch.device
    ) -> tuple[Tensor, list[Placement]]:
        heights = [len(piece.ranges[0]) for piece in pieces]
        shape = sum(heights), *map(len, pieces[0].ranges[1:])
        weight = torch.empty(shape, dtype=self.dtype, device=device)
        parts = zip(pieces, weight.split(heights), strict=True)
        return weight, [Placement(piece, self, target) for piece, target in parts]

    def problem(self, source: Source, piece: Piece) -> str | None:
        return _stored_problem(source, piece, self.block)

    def fill(self, target: Tensor, source: Source, piece: Piece) -> None:
        values = piece.read(source)
        if source.is_fp8(piece.name):
            scales = _fp8_scales(source, piece, self.block, (1, 1), target)
            values = values.to(target.device).float() * scales
        target.copy_(values)


@dataclass(frozen=True)
class BlockFp8:
    """FP8 with a scale for each block, as it is stored."""

    power_of_two_scales: bool = False
    block: int = FP8_BLOCK

    def _unfilled(self, rows: int, width: int, block_rows: int, device: torch.device) -> Any:
        values = torch.empty(rows, width, dtype=torch.float8_e4m3fn, device=device)
        scales = values.new_empty(rows // block_rows, -(-width // FP8_BLOCK), dtype=torch.float32)
        return Fp8Weight(values, scales, block_rows, self.power_of_two_scales)

    def allocate(
        self, pieces: Sequence[Piece], device: torch.device
    ) -> tuple[Weight, list[Placement]]:
        for piece in pieces:
            if piece.ranges[1].start % self.block:
                raise StartupError(
                    f"{piece.name}: FP8 shared experts need a width that is a "
                    f"multiple of {self.block}"
                )
        # Each run of `block_rows` rows must lie in one block of one piece.
        heights = [len(piece.ranges[0]) for piece in pieces]
        block_rows = math.gcd(self.block, *heights, *(piece.ranges[0].start for piece in pieces))
        blocks = [height // block_rows for height in heights]
        weight = self._unfilled(sum(heights), len(pieces[0].ranges[1]), block_rows, device)
        parts = zip(pieces, weight.values.split(heights), weight.scales.split(blocks), strict=True)
        return weight, [
            Placement(piece, self, replace(weight, values=own_values, scales=own_scales))
            for piece, own_values, own_scales in parts
        ]

    def problem(self, source: Source, piece: Piece) -> str | None:
        problem = _stored_problem(source, piece, self.block)
        if problem or source.is_fp8(piece.name):
            return problem
        return f"{piece.name} is not FP8, but the served one is"

    def fill(self, target: Any, source: Source, piece: Piece) -> None:
        target.values.copy_(piece.read(source))
        steps = target.block_rows, FP8_BLOCK
        target.scales.copy_(_fp8_scales(source, piece, self.block, steps, target.scales))


class Mxfp8(BlockFp8):
    """FP8 whose scales are powers of two. Its products have the bits of the dequantized weight."""

    def _unfilled(self, rows: int, width: int, block_rows: int, device: torch.device) -> Any:
        values = torch.empty(rows, width, dtype=torch.uint8, device=device)
        scales = values.new_empty(rows // block_rows, width // MX_RUN)
        return Mxfp8Weight(values, scales, block_rows)

    def problem(self, source: Source, piece: Piece) -> str | None:
        if problem := super().problem(source, piece):
            return problem
        scales = _all_scales(source, piece, self.block).cpu()  # quicker than six small kernels
        if ((scales.frexp().mantissa != 0.5) | (scales > LARGEST_MXFP8_SCALE)).any():
            return f"{piece.name}{SCALES} must hold powers of two, up to {LARGEST_MXFP8_SCALE:.0f}"
        return None

    def fill(self, target: Any, source: Source, piece: Piece) -> None:
        values = piece.read(source).to(target.values.device).view(torch.uint8)
        Mxfp8Weight.laid_out(values, target.values)
        steps = target.block_rows, MX_RUN
        scales = _fp8_scales(source, piece, self.block, steps, target.scales)
        target.scales.copy_(scales.contiguous().view(torch.int32) >> 23)


@dataclass(frozen=True)
class HostRows:
    """A table in host memory, which a machine's ranks share. Each fills some of its rows."""

    dtype: torch.dtype
    memory: HostMemory
    stays_in_file: bool = False  # whether the table is the file's own mapping, and no copy

    def allocate(
        self, pieces: Sequence[Piece], device: torch.device
    ) -> tuple[Tensor, list[Placement]]:
        (piece,) = pieces
        if self.stays_in_file:
            table = torch.empty(0, dtype=self.dtype)
            return table, [Placement(piece, self, table)]
        table = self.memory.allocate(piece.shape, self.dtype, device)
        return table, [Placement(piece._replace(rows=self.memory.own(len(table))), self, table)]

    def problem(self, source: Source, piece: Piece) -> str | None:
        problem = source.problem(piece.name, piece.shape)
        return problem and f"{piece.name} {problem}"

    def fill(self, target: Tensor, source: Source, piece: Piece) -> None:
        if self.stays_in_file:
            target.data = piece.read(source).to(self.dtype)
            return
        own = piece.rows or range(0)
        for start in own[::HOST_SLAB_ROWS]:
            rows = range(start, min(start + HOST_SLAB_ROWS, own.stop))
            target[start : rows.stop] = piece._replace(rows=rows).read(source).cpu()


class _Fp4Codes(Dense):
    def fill(self, target: Tensor, source: Source, piece: Piece) -> None:
        Fp4Weight.laid_out(piece.read(source).to(target.device), target)


class PackedFp4:
    """DeepSeek's FP4 matrices. A byte of `weight` holds two codes, and one of `scale` a run's."""

    def allocate(
        self, pieces: Sequence[Piece], device: torch.device
    ) -> tuple[Fp4Weight, list[Placement]]:
        def as_bytes(
            suffix: str, weights_per_byte: int, format: Dense
        ) -> tuple[Tensor, list[Placement]]:
            stored = [
                Piece(name.removesuffix("weight") + suffix, (rows, depth // weights_per_byte), own)
                for name, (rows, depth), own, *_ in pieces
            ]
            return format.allocate(stored, device)

        values, of_values = as_bytes("weight", 2, _Fp4Codes(torch.uint8))
        scales, of_scales = as_bytes("scale", MX_RUN, Dense(torch.uint8))
        return Fp4Weight(values.unflatten(1, (-1, MX_RUN // 2)), scales), of_values + of_scales
