"""Sparse attention, over a dense backend.

An indexer writes a page table with a row for each token: the slots of the keys that
it chose, by position. The dense backend then sees each token as a decode behind those keys.
"""

from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.formats import IndexOperands, Operands
from deepseek_det_kernels.launch import ceil_div
from deepseek_det_kernels.transfer import Uploader

from ..config.model_config import IndexerConfig
from ..layers.signatures import ChooseKeys
from ..layers.step import AttnForwardMethod
from .backend import AttentionPlan, Backend, GraphShape

SCORE_ELEMENTS = 2**25  # held at a time
ALIGNED_TOKENS = 16  # a slab starts at a multiple, so that the same kernels serve every slab


class SparsePlan(NamedTuple):
    choose_keys: ChooseKeys
    table: Tensor
    table_rows: Tensor
    lengths: Tensor
    width: int
    chosen: Tensor
    dense: AttentionPlan

    def _choose(self, index: IndexOperands) -> None:
        size = ceil_div(SCORE_ELEMENTS // self.width, ALIGNED_TOKENS) * ALIGNED_TOKENS
        for start in range(0, len(self.lengths), size):
            own = slice(start, start + size)
            rows = self.table_rows[own]
            lengths = self.lengths[own]
            self.choose_keys(
                index.take(own), self.table, rows, lengths, self.width, self.chosen[own]
            )

    def attend(self, operands: Operands) -> Tensor:
        if operands.indexed:
            self._choose(operands.indexed)
        return self.dense.attend(operands)


class SparseBackend(Backend):
    def __init__(self, dense: Backend, choose_keys: ChooseKeys, graph_tokens: int) -> None:
        super().__init__(dense.shape, dense.table, dense.dtype, dense.deterministic)
        self._dense = dense
        self._choose_keys = choose_keys
        self._top_k = cast(IndexerConfig, dense.shape.indexer).top_k
        self._graph_chosen = self.table.new_zeros(graph_tokens, self._top_k)
        dense.longest = min(dense.longest, self._top_k)

    def method(self, spans: Spans) -> AttnForwardMethod:
        return AttnForwardMethod.MLA

    def _among_chosen(self, each: Spans) -> Spans:
        last_keys = np.minimum(each.positions, self._top_k - 1)
        return each._replace(positions=last_keys, table_rows=np.arange(len(last_keys)))

    def graph_shapes(self, tokens: int) -> list[GraphShape]:
        return self._dense.graph_shapes(tokens)

    def graph_shape(self, decodes: Spans) -> GraphShape | None:
        return self._dense.graph_shape(self._among_chosen(decodes))

    def plan(
        self, spans: Spans, upload: Uploader, graph: GraphShape | None = None
    ) -> AttentionPlan:
        each = spans.each()
        count = len(each.tokens)
        table_rows, lengths = upload(each.table_rows, each.stops)
        if graph:
            chosen = self._graph_chosen[:count]
            width = self.table.shape[1]
        else:
            chosen = self.table.new_zeros(count, self._top_k)  # FA3 runs while ours only compile
            width = int(each.stops.max())
        self._dense.table = chosen
        dense = self._dense.plan(self._among_chosen(each), upload, graph)
        return SparsePlan(self._choose_keys, self.table, table_rows, lengths, width, chosen, dense)

    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        raise NotImplementedError("sparse attention is always absorbed")
