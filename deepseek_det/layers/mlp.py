"""Feed-forward layers. A rank computes its own columns of each product."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepseek_det_kernels.formats import Mixture, Routing, Weight
from deepseek_det_kernels.mxfp4_format import Mxfp4Weight

from .ops import Ops
from .step import Step


@dataclass(frozen=True)
class DenseMlp:
    gate_up: Weight
    down: Weight
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def forward(self, ops: Ops, step: Step, layer: int, x: Tensor) -> Tensor:
        inner = ops.gather(ops.silu_mul(ops.linear(x, self.gate_up, self.gate_up_bias)))
        return ops.gather(ops.linear(inner, self.down, self.down_bias))


@dataclass(frozen=True)
class ExpertMlp:
    """The shared MLP is cut into expert-sized parts that follow the routed experts, so one launch computes both."""

    router: Tensor  # [routed experts, hidden]
    choice_bias: Tensor | None
    routing: Routing
    gate_up: Weight  # [experts, 2 * width, hidden]
    down: Weight  # [experts, hidden, width]

    def forward(self, ops: Ops, step: Step, layer: int, x: Tensor) -> Tensor | Mixture:
        weights, ids = ops.route(ops.linear(x, self.router, out_dtype=torch.float32), self.choice_bias, self.routing)
        step.note_experts(layer, ids[:, : self.routing.top_k])
        groups = ops.group(ids, self.down.shape[0])
        inner = ops.gather(ops.expert_linear(x, self.gate_up, groups, gate=True))  # [tokens * picks, width]
        return ops.mix(ops.expert_linear(inner, self.down, groups), weights)


@dataclass(frozen=True)
class BiasedExpertMlp:
    """gpt-oss's experts. Every product has a bias, and the gate is clamped at `limit`."""

    router: Tensor  # [experts, hidden]
    router_bias: Tensor
    routing: Routing
    gate_up: Tensor | Mxfp4Weight  # [experts, 2 * width, hidden]; gate and up rows alternate
    gate_up_bias: Tensor
    down: Tensor | Mxfp4Weight  # [experts, hidden, width]
    down_bias: Tensor
    limit: float

    def forward(self, ops: Ops, step: Step, layer: int, x: Tensor) -> Tensor | Mixture:
        weights, ids = ops.route(ops.linear(x, self.router, self.router_bias, torch.float32), None, self.routing)
        step.note_experts(layer, ids)
        groups = ops.group(ids, self.down.shape[0])
        inner = ops.gather(ops.biased_expert_linear(x, self.gate_up, self.gate_up_bias, groups, self.limit))
        return ops.mix(ops.biased_expert_linear(inner, self.down, self.down_bias, groups), weights)
