"""Holds one layer's weights at a time, for a model that is larger than memory."""

from dataclasses import dataclass, fields, replace
from itertools import chain

from torch import Tensor, UntypedStorage

from deepseek_det_kernels.formats import HiddenState
from deepseek_det_kernels.weight_formats import tensors_of

from ..layers.decoder import Decoder, DecoderLayer, weights_in
from ..layers.step import Step
from .formats import Placement
from .loader import fill
from .sources import Source
from .table import WeightTable


@dataclass(frozen=True, kw_only=True)
class StreamedLayer(DecoderLayer):
    """A layer that reads its weights from the files for each step, and frees them after it."""

    source: Source
    placements: list[Placement]
    storages: list[tuple[UntypedStorage, int]]  # with their sizes

    def free(self) -> None:
        for storage, _ in self.storages:
            storage.resize_(0)

    def forward(self, step: Step, state: HiddenState) -> HiddenState:
        for storage, size in self.storages:
            storage.resize_(size)
        try:
            fill(self.placements, self.source)
            return super().forward(step, state)
        finally:
            self.free()


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def stream_layers(decoder: Decoder, table: WeightTable, source: Source) -> Decoder:
    """Load all of the unfilled table but the decoder's layers, which will load themselves."""
    placements = list(chain(*table.placements.values()))
    homes = {
        _address(tensor): at
        for at, layer in enumerate(decoder.layers)
        for weight in weights_in(layer)
        for tensor in tensors_of(weight)
    }
    by_layer: dict[int | None, list[Placement]] = {}
    for placement in placements:
        home = homes.get(_address(tensors_of(placement.target)[0]))
        by_layer.setdefault(home, []).append(placement)
    fill(by_layer[None], source)
    layers = []
    for at, layer in enumerate(decoder.layers):
        targets = chain.from_iterable(tensors_of(item.target) for item in by_layer[at])
        storages = {_address(target): target.untyped_storage() for target in targets}.values()
        sized = [(storage, storage.nbytes()) for storage in storages]
        own = {field.name: getattr(layer, field.name) for field in fields(layer)}
        layers.append(StreamedLayer(**own, source=source, placements=by_layer[at], storages=sized))
        layers[-1].free()
    return replace(decoder, layers=tuple(layers))
