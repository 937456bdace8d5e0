"""The record that a forward pass reads, and each layer's view of it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch import Tensor

from deepseek_det_kernels.compressed_format import CompressedLayer
from deepseek_det_kernels.formats import IndexOperands, Operands

from ..attention.backend import AttentionPlan
from ..attention.compressed import CompressedPlan
from ..cache.pool import LayerCache, paged_operands
from ..layers.cache_spec import ROUTED_EXPERTS
from ..layers.indexer import IndexCache
from ..layers.step import AttnForwardMethod, WantedRows
from ..models.model import Model

PIECEWISE = "piecewise"  # as a key's attention: it runs between graphs, so any plan will do


class GraphKey(NamedTuple):
    """Steps with equal keys launch the same kernels on the same addresses."""

    tokens: int  # with padding
    attention: Hashable


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """All that a forward pass reads of its step, on the device."""

    size: int  # tokens, without padding
    token_ids: Tensor  # IN_FLIGHT for the last draw of that table row
    positions: Tensor
    slots: Tensor
    table_rows: Tensor
    attention: AttentionPlan
    key_slots: Tensor | None = None  # for the MHA form: every slot of every sequence
    wanted_rows: Tensor | None = None  # whose hidden states are returned; None for all
    last_layer: "ForwardBatch | None" = None  # the wanted rows alone, if it pays to spare the rest
    graph_key: GraphKey | None = None  # None runs eagerly


class PagedStep:
    """The server's `Step`."""

    def __init__(
        self, model: Model, batch: ForwardBatch, cache: LayerCache, wanted: WantedRows | None = None
    ) -> None:
        self.ops = model.ops
        self.parallel = model.parallel
        self.method = AttnForwardMethod.MLA if batch.key_slots is None else AttnForwardMethod.MHA
        self.wanted = wanted
        self.rotary = model.rotary
        self.cache = cache
        self._batch = batch

    def store(
        self, q: Tensor, k: Tensor, v: Tensor, v_norm: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        return self.ops.rope_and_cache(
            q,
            k,
            v,
            rotary=self.rotary,
            positions=self._batch.positions,
            slots=self._batch.slots,
            k_cache=self.cache.keys,
            v_cache=self.cache.values,
            v_norm=v_norm,
            eps=eps,
        )

    def attend(
        self, q: Tensor, scale: float, q_rot: Tensor | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self.cache
        window = cache.spec.window
        operands = paged_operands(q, q_rot, cache.keys, cache.values, sinks, scale, window)
        return self._batch.attention.attend(operands)

    def index_cache(self) -> IndexCache:
        batch = self._batch
        return IndexCache(self.ops, self.cache.buffers, self.rotary, batch.positions, batch.slots)

    def attend_sparse(self, q: Tensor, scale: float, q_rot: Tensor, index: IndexOperands) -> Tensor:
        cache = self.cache
        operands = paged_operands(q, q_rot, cache.keys, cache.values, None, scale, window=0)
        return self._batch.attention.attend(operands._replace(indexed=index))

    def store_compressed(self, key: Tensor, layer: CompressedLayer) -> None:
        self.ops.v4.store_keys(key, layer, cast(CompressedPlan, self._batch.attention).places)

    def attend_compressed(self, operands: Operands) -> Tensor:
        return self._batch.attention.attend(operands)

    def latents(self) -> Tensor:
        return self.cache.values[self._batch.key_slots, 0]

    def attend_expanded(
        self, q: Tensor, q_rot: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> Tensor:
        k_rot = self.cache.keys[self._batch.key_slots]
        return self._batch.attention.attend(Operands(q, k, v, scale, q_rot=q_rot, k_rot=k_rot))

    def note_experts(self, ids: Tensor) -> None:
        if (kept := self.cache.buffers.get(ROUTED_EXPERTS)) is not None:
            kept[self._batch.slots, 0] = ids.short()
