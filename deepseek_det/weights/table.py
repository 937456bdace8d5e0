"""Where each checkpoint tensor goes in the stacked, sharded tensors that the layers hold."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from deepseek_det_kernels.formats import FP8_BLOCK, Fp8Weight, Weight

from ..distributed.layout import ExpertShard, Shard
from ..errors import StartupError


class Piece(NamedTuple):
    """Part of a checkpoint tensor; None stands for all rows or columns."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    third: range | None = None  # of a tensor with more than two dimensions

    @property
    def ranges(self) -> tuple[range, ...]:
        parts = (self.rows, self.columns, self.third, None)
        return tuple(part or range(size) for part, size in zip(parts, self.shape, strict=False))


class Placement(NamedTuple):
    piece: Piece
    target: Weight  # a view, filled in place

    @property
    def is_elsewhere(self) -> bool:
        """Whether the tensor belongs to other ranks alone."""
        return not self.target.shape.numel()


@dataclass
class WeightTable:
    """Allocates a model's tensors, unfilled, and remembers what belongs in them."""

    dtype: torch.dtype
    device: torch.device
    shard: Shard = Shard()
    stays_fp8: Callable[[str], bool] = lambda name: False
    power_of_two_scales: bool = False
    placements: dict[str, list[Placement]] = field(default_factory=dict)
    # The tensors that only drafts depend on. Most trainers lack them, so an update may too.
    optional: frozenset[str] = frozenset()
    expert_shard: ExpertShard | None = None  # of the routed experts; None splits them by `shard`

    @property
    def required(self) -> set[str]:
        return self.placements.keys() - self.optional

    def _place(self, piece: Piece, target: Weight) -> None:
        self.placements.setdefault(piece.name, []).append(Placement(piece, target))

    def tensor(self, *pieces: Piece, dtype: torch.dtype | None = None) -> Tensor:
        """The pieces stacked by rows. FP8 ones are dequantized as they load."""
        heights = [len(piece.ranges[0]) for piece in pieces]
        out = torch.empty(
            sum(heights),
            *map(len, pieces[0].ranges[1:]),
            dtype=dtype or self.dtype,
            device=self.device,
        )
        for piece, target in zip(pieces, out.split(heights), strict=True):
            self._place(piece, target)
        return out

    def vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.tensor(Piece(name, (size,)), dtype=dtype)

    def leave_out(self, pieces: Sequence[Piece], fp8: bool) -> None:
        """Other ranks hold these. With their names here, every rank judges an update alike."""
        nothing = torch.empty(0, device=self.device)
        for piece in pieces:
            self._place(piece, Fp8Weight(nothing, nothing) if fp8 else nothing)

    def all_stay_fp8(self, pieces: Iterable[Piece]) -> bool:
        return all(self.stays_fp8(piece.name) for piece in pieces)

    def matrix(self, *pieces: Piece) -> Weight:
        """The pieces stacked by rows, in FP8 if they all may stay so."""
        if not self.all_stay_fp8(pieces):
            return self.tensor(*pieces)
        # Each run of `block_rows` rows must lie in one block of one piece,
        # in every matrix of a stack too.
        block_rows = math.gcd(FP8_BLOCK, *(piece.ranges[0].start for piece in pieces))
        block_rows = math.gcd(block_rows, *(len(piece.ranges[0]) for piece in pieces))
        height = sum(len(piece.ranges[0]) for piece in pieces)
        width = len(pieces[0].ranges[1])
        values = torch.empty(height, width, dtype=torch.float8_e4m3fn, device=self.device)
        scales = torch.empty(
            height // block_rows, -(-width // FP8_BLOCK), dtype=torch.float32, device=self.device
        )
        out = Fp8Weight(values, scales, block_rows, self.power_of_two_scales)
        top = 0
        for piece in pieces:
            if piece.ranges[1].start % FP8_BLOCK:
                raise StartupError(
                    f"{piece.name}: FP8 shared experts need a width that is a "
                    f"multiple of {FP8_BLOCK}"
                )
            bottom = top + len(piece.ranges[0])
            part = replace(
                out,
                values=values[top:bottom],
                scales=scales[top // block_rows : bottom // block_rows],
            )
            self._place(piece, part)
            top = bottom
        return out

    def stack(
        self,
        matrices: Sequence[Sequence[Piece]],
        fp8: bool | None = None,
        dtype: torch.dtype | None = None,
    ) -> Weight:
        """[matrices, rows, columns], each matrix stacked from its pieces.

        With `fp8` false it has `dtype` or the model's, as part of a larger stack that has to.
        """
        pieces = [piece for matrix in matrices for piece in matrix]
        flat = self.tensor(*pieces, dtype=dtype) if fp8 is False else self.matrix(*pieces)
        shape = (len(matrices), -1)
        if isinstance(flat, Fp8Weight):
            return replace(
                flat, values=flat.values.unflatten(0, shape), scales=flat.scales.unflatten(0, shape)
            )
        return flat.unflatten(0, shape)
