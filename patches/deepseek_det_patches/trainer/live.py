"""The server's layers, holding a model's live parameters.

The family's own `build` runs once, without memory, and notes which tensors make each weight. Every
forward pass then fills those blanks from the module, since an optimizer, FSDP or the user may have
replaced its parameters.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepseek_det.config.model_config import ModelConfig
from deepseek_det.layers.decoder import DecoderLayer
from deepseek_det.layers.indexer import Indexer
from deepseek_det.models.families import build_decoder
from deepseek_det.weights.formats import Piece, WeightFormat
from deepseek_det.weights.table import WeightTable
from deepseek_det_kernels.weight_formats import Weight

from .backward.sparse import FrozenIndexer

Shapes = dict[str, tuple[int, ...]]

_LAYER = re.compile(r"^model\.layers\.\d+\.")
_EXPERT = re.compile(r"\.experts\.\d+\.(gate|up|down)_proj\.weight$")


class Rows(NamedTuple):
    """A matrix whose rows lie in several tensors."""

    parts: tuple[Tensor, ...]


class Stack(NamedTuple):
    """Experts' matrices [experts, width, depth]:
    the routed ones, never copied, then any parts of the shared one.
    """

    parts: tuple[Tensor, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(map(len, self.parts)), *self.parts[0].shape[1:]


@dataclass(frozen=True)
class _Blank:
    """One weight of a layer."""

    routed: str | None  # the parameter in which transformers stacks the routed experts
    routed_count: int
    pieces: tuple[Piece, ...]  # all else, named from the layer
    shape: tuple[int, ...]
    is_transposed: bool
    dtype: torch.dtype

    def needs(self) -> Shapes:
        stacked = {self.routed: (self.routed_count, *self.shape[1:])} if self.routed else {}
        return stacked | {piece.name: piece.shape for piece in self.pieces}

    def fill(self, tensors: dict[str, Tensor]) -> Tensor | Rows | Stack:
        parts = [_cut(tensors[piece.name], piece).to(self.dtype) for piece in self.pieces]
        if self.routed:
            shared = [torch.cat(parts).view(-1, *self.shape[1:])] if parts else []
            return Stack((tensors[self.routed].to(self.dtype), *shared))
        if len(parts) > 1:
            return Rows(tuple(parts)) if len(self.shape) == 2 else torch.cat(parts)
        return parts[0].mT if self.is_transposed else parts[0].reshape(self.shape)


def _cut(tensor: Tensor, piece: Piece) -> Tensor:
    if tuple(map(len, piece.ranges)) == piece.shape:
        return tensor
    return tensor[tuple(slice(part.start, part.stop) for part in piece.ranges)]


class _NotingTable(WeightTable):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype, torch.device("meta"))
        self.made_of: dict[Weight, tuple[Piece, ...]] = {}

    def allocate(self, pieces: Sequence[Piece], format: WeightFormat) -> Weight:
        weight = super().allocate(pieces, format)
        self.made_of[weight] = tuple(pieces)
        return weight

    def blank(self, weight: Tensor) -> _Blank:
        whole = weight if weight._base is None else weight._base
        pieces = [piece._replace(name=_LAYER.sub("", piece.name)) for piece in self.made_of[whole]]
        routed = [piece for piece in pieces if _EXPERT.search(piece.name)]
        name = None
        count = 0
        if routed:
            kind = "down_proj" if routed[0].name.endswith("down_proj.weight") else "gate_up_proj"
            name = _EXPERT.sub(f".experts.{kind}", routed[0].name)
            count = sum(piece.shape[0] for piece in routed) // weight.shape[1]
        others = tuple(pieces[len(routed) :])
        return _Blank(
            name, count, others, tuple(weight.shape), not weight.is_contiguous(), weight.dtype
        )


def _mapped(record: Any, kind: type, change: Any) -> Any:
    """The record, with `change` applied to each value of `kind` in it."""
    if isinstance(record, kind):
        return change(record)
    if not is_dataclass(record) or isinstance(record, type):
        return record
    return replace(
        record,
        **{item.name: _mapped(getattr(record, item.name), kind, change) for item in fields(record)},
    )


class LayerForm:
    """A layer without its weights. `needs` lists the module's tensors that it takes."""

    def __init__(self, layer: DecoderLayer, table: _NotingTable) -> None:
        layer = _mapped(layer, Indexer, lambda indexer: FrozenIndexer(**vars(indexer)))
        self._layer = _mapped(layer, Tensor, table.blank)
        self.needs: Shapes = {}
        _mapped(self._layer, _Blank, lambda blank: self.needs.update(blank.needs()))

    def fill(self, tensors: dict[str, Tensor]) -> DecoderLayer:
        return _mapped(self._layer, _Blank, lambda blank: blank.fill(tensors))


@torch.inference_mode(False)  # under which a view would not know its base
def layer_forms(config: ModelConfig, dtype: torch.dtype) -> list[LayerForm]:
    table = _NotingTable(dtype)
    return [LayerForm(layer, table) for layer in build_decoder(config, table).layers]
