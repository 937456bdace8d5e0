"""`torch_native`, the CPU's backend: fixed tiles in deterministic mode, else torch's attention."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans, offsets
from deepseek_det_kernels.cpu.attention import attend
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.transfer import Uploader

from .backend import AttentionPlan, Backend, GraphShape, concatenated


class _TiledPlan(NamedTuple):
    table: Tensor
    spans: Spans

    def attend(self, operands: Operands) -> Tensor:
        return attend(operands, self.table, self.spans)


class _StockPlan(NamedTuple):
    spans: Spans
    key_rows: list[Tensor]  # for each span

    def attend(self, operands: Operands) -> Tensor:
        runs = zip(self.spans.tokens, self.spans.counts, self.key_rows, strict=True)
        outputs = [_attend_one(operands, slice(first, first + n), rows) for first, n, rows in runs]
        return torch.cat(outputs)


def _attend_one(operands: Operands, tokens: slice, key_rows: Tensor) -> Tensor:
    own = operands._replace(q=operands.q[tokens], k=operands.k[key_rows])
    if operands.q_rot is not None and operands.k_rot is not None:
        own = own._replace(q_rot=operands.q_rot[tokens], k_rot=operands.k_rot[key_rows])
    keys = torch.arange(len(key_rows))
    distance = keys[-len(own.q) :, None] - keys
    visible = (distance >= 0) & (distance < (operands.window or len(keys)))
    q, k, v = (x.transpose(0, 1)[None] for x in (*concatenated(own), operands.v[key_rows]))
    out = F.scaled_dot_product_attention(q, k, v, visible, scale=operands.scale, enable_gqa=True)
    return out[0].transpose(0, 1)


class TorchBackend(Backend):
    def plan(
        self, spans: Spans, upload: Uploader, graph: GraphShape | None = None
    ) -> AttentionPlan:
        if self.deterministic or self.shape.sinks:  # torch's attention has no sinks
            return _TiledPlan(self.table, spans)
        sequences = zip(spans.table_rows, spans.stops, strict=True)
        return _StockPlan(spans, [self.table[row, :length] for row, length in sequences])

    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        starts = offsets(spans.stops).tolist()
        return _StockPlan(spans, list(map(torch.arange, starts[:-1], starts[1:])))
