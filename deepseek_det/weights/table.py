"""Where each checkpoint tensor goes in the stacked, sharded tensors that the layers hold."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor, UntypedStorage

from deepseek_det_kernels.weight_formats import (
    FP8_BLOCK,
    MX_DEPTH,
    Fp4Weight,
    Weight,
    map_tensors,
    tensors_of,
)

from ..distributed.layout import ExpertShard, Shard
from .formats import BlockFp8, Dense, HostRows, Mxfp8, Piece, Placement, WeightFormat
from .host_memory import HostMemory

Matrices = Sequence[Sequence[Piece]]  # each matrix stacks its pieces by rows
STACK_SLAB = 2**27  # elements of a whole stack that are filled at a time


class WholeStack(NamedTuple):
    """A layer's routed experts as one tall matrix, which is quicker to fill than hundreds."""

    names: list[str]  # of the tensors that it stands for
    slabs: list[Placement]
    whole: Placement

    def placements(self, stored: Tensor) -> list[Placement]:
        """Go by slabs if a fill needs memory: to convert, to upload, or to pack on a CPU."""
        values = tensors_of(self.whole.target)[0]
        is_alike = (stored.dtype, stored.device) == (values.dtype, values.device)
        is_direct = is_alike and (stored.is_cuda or stored.dtype != torch.uint8)
        return [self.whole] if is_direct else self.slabs


def _extended(tensor: Tensor, times: int) -> Tensor:
    """View the tensor together with those of its size that follow it in memory."""
    return tensor.as_strided((times * len(tensor), *tensor.shape[1:]), tensor.stride())


def _joined(placements: list[Placement], weight: Weight) -> list[Placement]:
    """Fill the weight at once if its pieces are consecutive rows of one tensor."""
    pieces = [placement.piece for placement in placements]
    are_consecutive = len(pieces) > 1 and all(
        upper._replace(rows=lower.rows) == lower and upper.ranges[0].stop == lower.ranges[0].start
        for upper, lower in pairwise(pieces)
    )
    if not are_consecutive:
        return placements
    rows = range(pieces[0].ranges[0].start, pieces[-1].ranges[0].stop)
    return [placements[0]._replace(piece=pieces[0]._replace(rows=rows), target=weight)]


@dataclass
class WeightTable:
    """Allocates a model's tensors, unfilled, and remembers what belongs in them."""

    dtype: torch.dtype
    device: torch.device
    shard: Shard = Shard()
    stays_fp8: Callable[[str], bool] = lambda name: False
    power_of_two_scales: bool = False
    fp8_block: int = FP8_BLOCK
    host_memory: HostMemory = field(default_factory=HostMemory)
    placements: dict[str, list[Placement]] = field(default_factory=dict)
    # The tensors that only drafts depend on. Most trainers lack them, so an update may too.
    optional: frozenset[str] = frozenset()
    frozen: frozenset[str] = frozenset()  # tables that trainers leave as they are, and do not send
    expert_shard: ExpertShard | None = None  # of the routed experts; None splits them by `shard`
    is_streamed: bool = False  # whether the layers' weights stay on disk until each layer runs
    stacks: dict[str, WholeStack] = field(default_factory=dict)  # by their first tensors' names

    @property
    def required(self) -> set[str]:
        return self.placements.keys() - self.optional - self.frozen

    def held_tensors(self, names: Iterable[str] | None = None) -> list[Tensor]:
        """A view for each piece that this rank holds on its device, by default of all tensors."""
        placements = chain(
            *map(self.placements.__getitem__, self.placements if names is None else names)
        )
        targets = (item.target for item in placements if not isinstance(item.format, HostRows))
        return [tensor for target in targets if target is not None for tensor in tensors_of(target)]

    def storages(self) -> list[UntypedStorage]:
        """The memory behind `held_tensors`, each block once."""
        storages = (tensor.untyped_storage() for tensor in self.held_tensors())
        return list({storage.data_ptr(): storage for storage in storages}.values())

    def _remember(self, placements: Iterable[Placement]) -> None:
        for placement in placements:
            self.placements.setdefault(placement.piece.name, []).append(placement)

    def allocate(self, pieces: Sequence[Piece], format: WeightFormat) -> Weight:
        weight, placements = format.allocate(pieces, self.device)
        self._remember(_joined(placements, weight))
        return weight

    def format_of(self, matrices: Matrices, quantizes_inputs: bool = True) -> WeightFormat:
        """FP8 if all the pieces may stay so, or else the model's dtype.

        Only blocks of 128 meet quantized inputs. Otherwise FP8 just saves memory, and moves no bit.
        """
        if all(self.stays_fp8(piece.name) for piece in chain(*matrices)):
            if quantizes_inputs and self.fp8_block == FP8_BLOCK:
                return BlockFp8(self.power_of_two_scales)
            is_exact = self.power_of_two_scales and self.dtype == torch.bfloat16
            if is_exact and len(matrices[0][0].ranges[1]) % MX_DEPTH == 0:
                return Mxfp8(block=self.fp8_block)
        return Dense(self.dtype, self.fp8_block)

    def tensor(self, *pieces: Piece, dtype: torch.dtype | None = None) -> Tensor:
        """The pieces stacked by rows, never quantized."""
        return cast(Tensor, self.allocate(pieces, Dense(dtype or self.dtype, self.fp8_block)))

    def host_table(self, name: str, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        self.frozen |= {name}
        format = HostRows(dtype, self.host_memory, self.is_streamed)
        return cast(Tensor, self.allocate([Piece(name, shape)], format))

    def vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.tensor(Piece(name, (size,)), dtype=dtype)

    def matrix(self, *pieces: Piece, quantizes_inputs: bool = True) -> Weight:
        """The pieces stacked by rows, in their own format."""
        return self.allocate(pieces, self.format_of([pieces], quantizes_inputs))

    def stack(self, matrices: Matrices, format: WeightFormat) -> Weight:
        """A weight [matrices, rows, columns]."""
        flat = self.allocate(list(chain(*matrices)), format)
        routed = [piece.name for piece in chain(*matrices) if ".experts." in piece.name]
        if routed and self.shard.size == 1 and self.expert_shard is None:
            self._remember_stack(routed)
            if isinstance(flat, Fp4Weight):
                self._remember_stack([name.removesuffix("weight") + "scale" for name in routed])
        return map_tensors(flat, lambda tensor: tensor.unflatten(0, (len(matrices), -1)))

    def _remember_stack(self, names: list[str]) -> None:
        height, width = self.placements[names[0]][-1].piece.shape
        step = max(STACK_SLAB // (height * width), 1)

        def slab(start: int, count: int) -> Placement:
            rows = range(start * height, (start + count) * height)
            _, format, first = self.placements[names[start]][-1]
            target = map_tensors(first, partial(_extended, times=count))
            piece = Piece(names[0], (len(names) * height, width), rows)
            return Placement(piece, format, target)

        slabs = [slab(at, min(step, len(names) - at)) for at in range(0, len(names), step)]
        self.stacks[names[0]] = WholeStack(names, slabs, slab(0, len(names)))

    def with_whole_stacks(self, stored: dict[str, Tensor]) -> "WeightTable":
        """Return a view of the table in which each of these tensors stands for its whole stack."""
        whole = {name: self.stacks[name].placements(tensor) for name, tensor in stored.items()}
        return replace(self, placements=cast(dict, ChainMap(whole, self.placements)))

    def leave_out(self, matrices: Matrices, format: WeightFormat) -> None:
        """Other ranks hold these. With their names here, every rank judges an update alike."""
        if matrices:
            _, placements = format.allocate(list(chain(*matrices)), torch.device("meta"))
            self._remember(placement._replace(target=None) for placement in placements)
