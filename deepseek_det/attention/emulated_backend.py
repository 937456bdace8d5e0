"""`triton` and `fa3` as a CPU emulates them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.emulation.attention import Tile, attend, in_fa3s_order, in_tritons_order
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.transfer import Uploader

from .backend import AttentionPlan, Backend, GraphShape


class _Plan(NamedTuple):
    table: Tensor
    spans: Spans
    order: Callable[[Tile], Tensor]

    def attend(self, operands: Operands) -> Tensor:
        return attend(operands, *self)


class EmulatedTriton(Backend):
    order = staticmethod(in_tritons_order)

    def plan(
        self, spans: Spans, upload: Uploader, graph: GraphShape | None = None
    ) -> AttentionPlan:
        return _Plan(self.table, spans, self.order)

    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        raise NotImplementedError("only deterministic mode is emulated, and it is always absorbed")


class EmulatedFa3(EmulatedTriton):
    order = staticmethod(in_fa3s_order)
