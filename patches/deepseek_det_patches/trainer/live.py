"""The server's layers, holding a model's live parameters.

The family's own `build` runs once, without memory, and notes which tensors make each weight. Every
forward pass then fills those blanks from the module, since an optimizer, FSDP or the user may have
replaced its parameters. Masters are quantized on the way, into the server's own formats.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from deepseek_det.config.model_config import ModelConfig
from deepseek_det.layers.attention import LatentAttention
from deepseek_det.layers.decoder import DecoderLayer
from deepseek_det.layers.indexer import Indexer
from deepseek_det.models.families import build_decoder, family_of
from deepseek_det.tracing.names import WeightNames
from deepseek_det.weights.formats import Dense, PackedFp4, Piece, WeightFormat
from deepseek_det.weights.names import SCALES
from deepseek_det.weights.table import WeightTable
from deepseek_det.weights.tensor_source import TensorSource
from deepseek_det_kernels.compressed_format import Pooling
from deepseek_det_kernels.formats import HyperConnectionWeights, NgramTable
from deepseek_det_kernels.weight_formats import Mxfp4Weight, Weight, map_tensors

from .backward.gradients import StraightThrough
from .backward.latent import TrainedLatentAttention
from .backward.sparse import FrozenIndexer
from .compressed.engram import EngramTables
from .quantized.quantizer import FP4_SCALES, Quantizer, Rounded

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


class QuantizedWeight(NamedTuple):
    """A weight whose forward product is quantized. Gradients go through its dequantized form."""

    dequantized: Tensor | Rows | Stack
    served: tuple[Weight, ...]  # one for each part of a `Stack`, or else just one

    @property
    def shape(self) -> tuple[int, ...]:
        return cast(Tensor | Stack, self.dequantized).shape


@dataclass(frozen=True)
class _Blank:
    """One weight of a layer."""

    routed: str | None  # the parameter in which transformers stacks the routed experts
    routed_count: int
    pieces: tuple[Piece, ...]  # all else, named from the layer
    shape: tuple[int, ...]
    is_transposed: bool
    dtype: torch.dtype
    format: WeightFormat  # on a server that keeps FP8
    published: tuple[tuple[Piece, ...], ...]  # the routed experts' pieces, and the others

    def needs(self) -> Shapes:
        stacked = {self.routed: (self.routed_count, *self.shape[1:])} if self.routed else {}
        return stacked | {piece.name: piece.shape for piece in self.pieces}

    def fill(self, tensors: dict[str, Tensor]) -> Tensor | Rows | Stack:
        parts = [_cut(tensors[piece.name], piece).to(self.dtype) for piece in self.pieces]
        if self.routed:
            shared = [torch.cat(parts).view(-1, *self.shape[1:])] if parts else []
            return Stack((tensors[self.routed].to(self.dtype), *shared))
        if len(parts) > 1:
            return Rows(tuple(parts)) if len(self.shape) == 2 else torch.cat(parts).view(self.shape)
        return parts[0].mT if self.is_transposed else parts[0].reshape(self.shape)

    def as_served(
        self, source: TensorSource, stack: Rounded | None, device: torch.device
    ) -> tuple[Weight, ...]:
        """Lay the weight out as the server's loader does.

        The routed experts' `stack` goes as one matrix, since they may be hundreds.
        """
        routed, others = self.published
        if stack:
            routed = (Piece("experts.weight", (self.routed_count * self.shape[1], self.shape[2])),)
            scales = f"experts.weight{SCALES}" if stack.is_fp8 else f"experts.{FP4_SCALES}"
            as_matrix = {
                routed[0].name: stack.values.flatten(2).flatten(0, 1),
                scales: stack.scales.flatten(0, 1),
            }
            source = TensorSource(source.tensors | as_matrix)
        served = []
        for pieces in filter(None, (routed, others)):
            weight, placements = self.format.allocate(pieces, device)
            for piece, format, target in placements:
                format.fill(target, source, piece)
            if self.routed:
                experts = weight.shape[0] // self.shape[1]
                weight = map_tensors(weight, partial(torch.unflatten, dim=0, sizes=(experts, -1)))
            served.append(weight)
        return tuple(served)


def _is_whole_stack(rounded: Rounded, block: int) -> bool:
    """Tell whether this is a stack of experts whose blocks are all whole."""
    values = rounded.values
    is_stack = values.dim() > 2
    return is_stack and (not rounded.is_fp8 or values.shape[1] == rounded.scales.shape[1] * block)


def _cut(tensor: Tensor, piece: Piece) -> Tensor:
    if tuple(map(len, piece.ranges)) == piece.shape:
        return tensor
    return tensor[tuple(slice(part.start, part.stop) for part in piece.ranges)]


class _NotingTable(WeightTable):
    def __init__(self, dtype: torch.dtype, module_names: dict[str, str]) -> None:
        super().__init__(dtype, torch.device("meta"))
        self._module_names = module_names
        self._made_of: dict[Weight, tuple[tuple[Piece, ...], WeightFormat]] = {}

    def allocate(self, pieces: Sequence[Piece], format: WeightFormat) -> Weight:
        """Allocate a plain tensor in any case, since a blank stands for masters."""
        plain = format if isinstance(format, Dense) else Dense(self.dtype)
        weight = super().allocate(pieces, plain)
        self._made_of[weight] = tuple(pieces), format
        return weight

    def blank(self, weight: Tensor) -> _Blank:
        published, format = self._made_of[weight if weight._base is None else weight._base]
        pieces = [
            piece._replace(name=_LAYER.sub("", self._module_names.get(piece.name, piece.name)))
            for piece in published
        ]
        routed = [piece for piece in pieces if _EXPERT.search(piece.name)]
        name = None
        count = 0
        if routed:
            kind = "down_proj" if routed[0].name.endswith("down_proj.weight") else "gate_up_proj"
            name = _EXPERT.sub(f".experts.{kind}", routed[0].name)
            count = sum(piece.shape[0] for piece in routed) // weight.shape[1]
        return _Blank(
            routed=name,
            routed_count=count,
            pieces=tuple(pieces[len(routed) :]),
            shape=tuple(weight.shape),
            is_transposed=not weight.is_contiguous(),
            dtype=weight.dtype,
            format=format,
            published=(published[: len(routed)], published[len(routed) :]),
        )


def _mapped(record: Any, kind: type, change: Any) -> Any:
    """The record, with `change` applied to each value of `kind` in it."""
    if isinstance(record, kind):
        return change(record)
    if isinstance(record, Pooling | HyperConnectionWeights):
        return type(record)(*(_mapped(item, kind, change) for item in record))
    if not is_dataclass(record) or isinstance(record, type):
        return record
    return replace(
        record,
        **{item.name: _mapped(getattr(record, item.name), kind, change) for item in fields(record)},
    )


class LayerForm:
    """A layer without its weights. `needs` lists the module's tensors that it takes."""

    def __init__(
        self,
        layer: DecoderLayer,
        index: int,
        table: _NotingTable,
        quantizer: Quantizer | None,
        engram_tables: EngramTables | None,
    ) -> None:
        self._frozen = engram_tables.named(index) if engram_tables else []
        if engram_tables:
            layer = _mapped(layer, NgramTable, lambda _: engram_tables.of_layer(index))
        layer = _mapped(layer, Indexer, lambda indexer: FrozenIndexer(**vars(indexer)))
        layer = _mapped(layer, LatentAttention, lambda own: TrainedLatentAttention(**vars(own)))
        self._layer = _mapped(layer, Tensor, table.blank)
        self._prefix = f"model.layers.{index}."
        self._table = table
        self._quantizer = quantizer
        self.needs: Shapes = {}
        _mapped(self._layer, _Blank, lambda blank: self.needs.update(blank.needs()))

    def fill(
        self, tensors: dict[str, Tensor], keeps_fp8: bool, names: WeightNames | None = None
    ) -> DecoderLayer:
        """Return the layer with these tensors. A trace's `names` are told where each weight is."""
        # An indexer's matrices may be stacked on others. They get no gradient, not one of zeros.
        tensors = {name: x.detach() if ".indexer." in name else x for name, x in tensors.items()}
        quantized = self._quantizer and self._quantizing(self._quantizer, tensors, keeps_fp8)
        if names:
            for tensor, piece in self._frozen:
                names.add(tensor, [piece])

        def fill(blank: _Blank) -> object:
            weight = quantized(blank) if quantized else blank.fill(tensors)
            if names:
                names.add(weight, chain(*blank.published))
            return weight

        return _mapped(self._layer, _Blank, fill)

    def _quantizing(
        self, quantizer: Quantizer, tensors: dict[str, Tensor], keeps_fp8: bool
    ) -> Callable[[_Blank], object]:
        """Quantize the layer's masters, and return the function that fills a blank from them."""
        dtype = self._table.dtype
        device = next(iter(tensors.values())).device
        rounded: dict[str, Rounded] = {}
        served: dict[str, Tensor] = {}
        for own_name in self.needs:
            if quantizer.covers(name := self._prefix + own_name):
                master = tensors[own_name].to(dtype)
                rounded[own_name] = own = quantizer.quantize(name, master, dequantizes=True)
                tensors[own_name] = StraightThrough.apply(master, own.dequantized)
                if own.is_fp8 and keeps_fp8 and not _is_whole_stack(own, quantizer.block):
                    served |= own.named
        config = quantizer.config
        source = TensorSource(family_of(config).rename_tensors(served, config, self._table))

        def fill(blank: _Blank) -> Tensor | Rows | Stack | QuantizedWeight:
            plain = blank.fill(tensors)
            is_fp8 = keeps_fp8 and not isinstance(blank.format, Dense)
            own = rounded.get(next(iter(blank.needs())))
            if is_fp8 or isinstance(blank.format, PackedFp4):
                stack = own if own and _is_whole_stack(own, quantizer.block) else None
                return QuantizedWeight(plain, blank.as_served(source, stack, device))
            if own and not own.is_fp8:
                return QuantizedWeight(plain, (Mxfp4Weight(own.values, own.scales),))
            return plain

        return fill


@torch.inference_mode(False)  # under which a view would not know its base
def layer_forms(
    config: ModelConfig,
    dtype: torch.dtype,
    quantizer: Quantizer | None,
    module_names: dict[str, str],
    engram_tables: EngramTables | None,
) -> list[LayerForm]:
    """`module_names` has the model's name for each tensor that the family names otherwise."""
    table = _NotingTable(dtype, module_names)
    if quantizer:
        table.stays_fp8 = quantizer.fp8_names.__contains__
    if not config.is_fp8:  # MXFP4's masters have the names and shapes of an unquantized model's
        config = replace(config, quantization=None)
    layers = build_decoder(config, table).layers
    return [
        LayerForm(layer, index, table, quantizer, engram_tables)
        for index, layer in enumerate(layers)
    ]
