"""The backend of DeepSeek-V4's attention, on a CPU and on a GPU.

It keeps the step's keys too, since where they go depends on the runs of tokens in the step.
"""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans, offsets
from deepseek_det_kernels.compressed_format import SHORT_RUN, CompressedLayer, Places
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.transfer import Uploader

from ..config.model_config import CompressedAttentionConfig
from ..layers.v4_ops import V4Ops
from .backend import AttentionPlan, Backend, pad_rows


class CompressedPlan(NamedTuple):
    ops: V4Ops
    places: Places
    has_long_run: bool
    graph_key: None = None

    def attend(self, operands: Operands) -> Tensor:
        ops = self.ops
        places = self.places
        layer = cast(CompressedLayer, operands.compressed)
        ops.store_keys(operands.k[:, 0], layer, places)
        if layer.compression:
            ops.compress(layer, places)
            if self.has_long_run:
                ops.keep_inputs(layer, places)
        q, index_q = ops.rotate_queries(operands.q, layer, places)
        chosen = None if index_q is None else ops.choose_entries(index_q, layer, places)
        return ops.attend(operands._replace(q=q), layer, places, chosen)


class CompressedBackend(Backend):
    def __init__(
        self, shape: CompressedAttentionConfig, table: Tensor, dtype: torch.dtype, ops: V4Ops
    ) -> None:
        super().__init__(shape, table, dtype, deterministic=True)
        self._ops = ops
        self._page = shape.page

    def fits_graph(self, spans: Spans) -> bool:
        return bool(spans.counts.max() <= SHORT_RUN)

    def plan(self, spans: Spans, upload: Uploader, graphed: bool = False) -> AttentionPlan:
        return self.plan_windows(spans, None, upload, graphed)

    def plan_windows(
        self, spans: Spans, window_pages: np.ndarray | None, upload: Uploader, graphed: bool
    ) -> AttentionPlan:
        """`window_pages` is `ModelInputs`'. Spans that continue one another make one run."""
        each = spans.each()
        rows = each.table_rows
        positions = each.positions
        if window_pages is None:
            own = (positions // self._page + 1) * (rows > 0)
            window_pages = np.stack([own, np.maximum(own - 1, 0)], 1)
        breaks = np.flatnonzero((np.diff(rows) != 0) | (np.diff(positions) != 1)) + 1
        counts = np.diff(breaks, prepend=0, append=len(rows))
        starts = positions[offsets(counts)[:-1]].repeat(counts)
        runs = [rows, positions, starts, starts + counts.repeat(counts)]
        (tokens,) = upload(np.column_stack([*runs, pad_rows(window_pages, len(rows))]))
        longest = self.table.shape[1] if graphed else int(positions.max()) + 1
        return CompressedPlan(
            self._ops, Places(tokens, self.table, longest), counts.max() > SHORT_RUN
        )

    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        raise NotImplementedError("only latent attention has an expanded form")
