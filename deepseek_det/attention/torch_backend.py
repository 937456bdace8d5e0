"""`torch_native`, the CPU's backend: fixed tiles in deterministic mode, torch's fused attention otherwise."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.attention_plan import Spans
from deepseek_det_kernels.cpu.attention import attend
from deepseek_det_kernels.formats import Operands

from .backend import Attend, Backend, Upload, concatenated, offsets


class TorchBackend(Backend):
    def plan(self, spans: Spans, upload: Upload, graphed: bool = False) -> Attend:
        if self.deterministic or self.shape.sinks:  # torch's attention has no sinks
            return partial(attend, table=self.table, spans=spans)
        lengths = spans.positions + spans.counts
        keys = [self.table[row, :length] for row, length in zip(spans.table_rows, lengths, strict=True)]
        return partial(_attend_each, spans, keys)

    def plan_expanded(self, spans: Spans, upload: Upload) -> Attend:
        starts = offsets(spans.positions + spans.counts).tolist()
        return partial(_attend_each, spans, list(map(torch.arange, starts[:-1], starts[1:])))


def _attend_each(spans: Spans, keys: list[Tensor], operands: Operands) -> Tensor:
    outputs = []
    for first, count, rows in zip(spans.tokens, spans.counts, keys, strict=True):
        own = operands._replace(q=operands.q[first : first + count], k=operands.k[rows])
        if operands.q_rot is not None and operands.k_rot is not None:
            own = own._replace(q_rot=operands.q_rot[first : first + count], k_rot=operands.k_rot[rows])
        distance = torch.arange(len(rows) - count, len(rows))[:, None] - torch.arange(len(rows))
        visible = (distance >= 0) & (distance < (operands.window or len(rows)))
        q, k, v = (x.transpose(0, 1)[None] for x in (*concatenated(own), operands.v[rows]))
        out = F.scaled_dot_product_attention(q, k, v, visible, scale=operands.scale, enable_gqa=True)
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)
