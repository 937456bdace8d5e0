"""DeepSeek-V4's experts. Their gate is clamped, and the shared one has a format of its own."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from deepseek_det_kernels.formats import ListedExperts, Mixture, Routing, Weight
from deepseek_det_kernels.mxfp4_format import Mxfp4Weight

from ..distributed.dispatch import Gather
from .mlp import mix
from .ops import Ops
from .step import Step


@dataclass(frozen=True, kw_only=True)
class ClampedExpertMlp:
    router: Tensor  # [experts, hidden]
    choice: Tensor  # a bias on the scores, which moves the choice alone
    routing: Routing
    gate_up: Weight | Mxfp4Weight  # [own experts, 2 * width, hidden]
    down: Weight | Mxfp4Weight  # [experts, hidden, width]
    shared_gate_up: Weight
    shared_down: Weight
    limit: float

    def _route(self, ops: Ops, logits: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        return ops.route(logits, self.choice, self.routing)

    def _experts(self, ops: Ops, x: Tensor, ids: Tensor, gather: Gather) -> Tensor:
        """This rank's columns of a row for each pick."""
        groups = ops.group(ids, self.down.shape[0])
        if isinstance(self.gate_up, Mxfp4Weight):
            inner = ops.v4.fp4_expert_linear(x, self.gate_up, groups, self.limit)
        else:
            inner = ops.v4.clamped_silu_mul(ops.expert_linear(x, self.gate_up, groups), self.limit)
        if isinstance(self.down, Mxfp4Weight):
            return ops.v4.fp4_expert_linear(gather(inner), self.down, groups, None)
        return ops.expert_linear(gather(inner), self.down, groups)

    def routed(self, step: Step, x: Tensor, token_ids: Tensor) -> Tensor | Mixture:
        ops = step.ops
        logits = ops.linear(x, self.router, out_dtype=torch.float32)
        weights, ids = self._route(ops, logits, token_ids)
        step.note_experts(ids)
        outputs = step.parallel.dispatch(x, ids, len(self.router), partial(self._experts, ops))
        return mix(step, outputs.flatten(0, 1), weights)

    def shared(self, step: Step, x: Tensor) -> Tensor:
        ops = step.ops
        inner = ops.v4.clamped_silu_mul(ops.linear(x, self.shared_gate_up), self.limit)
        return step.parallel.gather(ops.linear(step.parallel.gather(inner), self.shared_down))


class ListedExpertMlp(ClampedExpertMlp):
    """`choice` is a table of each token id's experts. The router only weighs them."""

    def _route(self, ops: Ops, logits: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        return ops.route(logits, None, self.routing, ListedExperts(self.choice, token_ids))
