"""Where each checkpoint tensor goes in the stacked, sharded tensors that the layers hold."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from deepseek_det_kernels.weight_formats import Weight, map_tensors, tensors_of

from ..distributed.layout import ExpertShard, Shard
from .formats import BlockFp8, Dense, Piece, Placement, WeightFormat

Matrices = Sequence[Sequence[Piece]]  # each matrix stacks its pieces by rows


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

    def held_tensors(self) -> list[Tensor]:
        """A view for each piece that this rank holds."""
        targets = (item.target for item in chain(*self.placements.values()))
        return [tensor for target in targets if target is not None for tensor in tensors_of(target)]

    def _remember(self, placements: Iterable[Placement]) -> None:
        for placement in placements:
            self.placements.setdefault(placement.piece.name, []).append(placement)

    def allocate(self, pieces: Sequence[Piece], format: WeightFormat) -> Weight:
        weight, placements = format.allocate(pieces, self.device)
        self._remember(placements)
        return weight

    def format_of(self, matrices: Matrices) -> WeightFormat:
        """FP8 if all the pieces may stay so, or else the model's dtype."""
        if all(self.stays_fp8(piece.name) for piece in chain(*matrices)):
            return BlockFp8(self.power_of_two_scales)
        return Dense(self.dtype)

    def tensor(self, *pieces: Piece, dtype: torch.dtype | None = None) -> Tensor:
        """The pieces stacked by rows, never quantized."""
        return cast(Tensor, self.allocate(pieces, Dense(dtype or self.dtype)))

    def vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.tensor(Piece(name, (size,)), dtype=dtype)

    def matrix(self, *pieces: Piece) -> Weight:
        """The pieces stacked by rows, in their own format."""
        return self.allocate(pieces, self.format_of([pieces]))

    def stack(self, matrices: Matrices, format: WeightFormat) -> Weight:
        """A weight [matrices, rows, columns]."""
        flat = self.allocate(list(chain(*matrices)), format)
        return map_tensors(flat, lambda tensor: tensor.unflatten(0, (len(matrices), -1)))

    def leave_out(self, matrices: Matrices, format: WeightFormat) -> None:
        """Other ranks hold these. With their names here, every rank judges an update alike."""
        if matrices:
            _, placements = format.allocate(list(chain(*matrices)), torch.device("meta"))
            self._remember(placement._replace(target=None) for placement in placements)
