"""The record that a forward pass reads, and each layer's view of it."""

from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor

from deepseek_det_kernels.compressed_format import Places
from deepseek_det_kernels.formats import History, IndexOperands, NgramTable, Operands, StepTokens

from ..attention.backend import AttentionPlan, GraphShape
from ..attention.sparse import SparsePlan
from ..cache.pool import LayerCache, paged_operands
from ..layers.cache_spec import ROUTED_EXPERTS
from ..layers.indexer import IndexCache
from ..layers.step import AttnForwardMethod, WantedRows
from ..models.model import Model

# The shape of the graphs that take any step. They are cut wherever a layer calls its plan.
PIECEWISE = GraphShape("piecewise")


class GraphKey(NamedTuple):
    """Steps with equal keys launch the same kernels on the same addresses."""

    tokens: int  # with padding
    shape: GraphShape


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """All that a forward pass reads of its step, on the device."""

    size: int  # tokens, without padding
    tokens: StepTokens
    attention: AttentionPlan | None  # if the model has an attention backend
    places: Places | None = None  # if the pool has window pages
    key_slots: Tensor | None = None  # for the MHA form: every slot of every sequence
    wanted_rows: Tensor | None = None  # of those that leave the last layer; None for all
    # By layer: the only rows that go on from its attention, and the batch of those rows.
    narrowings: "dict[int, tuple[Tensor, ForwardBatch]]" = field(default_factory=dict)
    graph_key: GraphKey | None = None  # None runs eagerly


class PagedStep:
    """The server's `Step`."""

    def __init__(
        self,
        model: Model,
        batch: ForwardBatch,
        cache: LayerCache,
        history: History,
        token_ids: Tensor,
    ) -> None:
        self.ops = model.ops
        self.parallel = model.parallel.sharing_tokens(len(token_ids))
        self.method = AttnForwardMethod.MLA if batch.key_slots is None else AttnForwardMethod.MHA
        self.wanted: WantedRows | None = None
        self.token_ids = token_ids
        self.rotary = model.rotary
        self.cache = cache
        self.places = batch.places
        self._tokens = batch.tokens
        self._history = history
        self._token_classes = cast(Tensor, model.token_classes)
        self._plan = cast(AttentionPlan, batch.attention)
        self._key_slots = batch.key_slots

    def store(
        self, q: Tensor, k: Tensor, v: Tensor, v_norm: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        return self.ops.rope_and_cache(
            q,
            k,
            v,
            rotary=self.rotary,
            positions=self._tokens.positions,
            slots=self._tokens.slots,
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
        return self._plan.attend(operands)

    def index_cache(self) -> IndexCache:
        tokens = self._tokens
        return IndexCache(self.ops, self.cache.buffers, self.rotary, tokens.positions, tokens.slots)

    @property
    def chosen(self) -> Tensor:
        return cast(SparsePlan, self._plan).chosen

    def attend_sparse(
        self, q: Tensor, scale: float, q_rot: Tensor, index: IndexOperands | None
    ) -> Tensor:
        cache = self.cache
        operands = paged_operands(q, q_rot, cache.keys, cache.values, None, scale, window=0)
        return self._plan.attend(operands._replace(indexed=index))

    def latents(self) -> Tensor:
        return self.cache.values[self._key_slots, 0]

    def attend_expanded(
        self, q: Tensor, q_rot: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> Tensor:
        k_rot = self.cache.keys[self._key_slots]
        return self._plan.attend(Operands(q, k, v, scale, q_rot=q_rot, k_rot=k_rot))

    def look_up_ngrams(self, table: NgramTable, runs: range, dtype: torch.dtype) -> Tensor:
        known = self._token_classes, self._tokens, self._history
        return self.ops.look_up_ngrams(table, *known, runs, dtype)

    def note_experts(self, ids: Tensor) -> None:
        if (kept := self.cache.buffers.get(ROUTED_EXPERTS)) is not None:
            kept[self._tokens.slots, 0] = ids.short()
