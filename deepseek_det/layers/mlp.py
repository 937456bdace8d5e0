"""Feed-forward layers. A rank computes its own columns of each product."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepseek_det_kernels.formats import Mixture, Routing, Weight
from deepseek_det_kernels.mxfp4_format import Mxfp4Weight

from .step import Step


def _mix(step: Step, outputs: Tensor, weights: Tensor) -> Tensor | Mixture:
    """The sum over experts, left to the norm that follows unless ranks must gather it first."""
    if step.ops.takes_mixtures and step.parallel.shard.size == 1:
        return Mixture(outputs, weights)
    return step.parallel.gather(step.ops.combine(outputs, weights))


@dataclass(frozen=True, kw_only=True)
class DenseMlp:
    gate_up: Weight
    down: Weight
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    routing: None = None

    def forward(self, step: Step, x: Tensor) -> Tensor:
        ops = step.ops
        inner = step.parallel.gather(ops.silu_mul(ops.linear(x, self.gate_up, self.gate_up_bias)))
        return step.parallel.gather(ops.linear(inner, self.down, self.down_bias))


@dataclass(frozen=True, kw_only=True)
class ExpertMlp:
    """The shared MLP is cut into expert-sized parts that follow the routed experts.

    One launch then computes both.
    """

    router: Tensor  # [routed experts, hidden]
    choice_bias: Tensor | None
    routing: Routing
    gate_up: Weight  # [experts, 2 * width, hidden]
    down: Weight  # [experts, hidden, width]

    def forward(self, step: Step, x: Tensor) -> Tensor | Mixture:
        ops = step.ops
        logits = ops.linear(x, self.router, out_dtype=torch.float32)
        weights, ids = ops.route(logits, self.choice_bias, self.routing)
        step.note_experts(ids[:, : self.routing.top_k])
        groups = ops.group(ids, self.down.shape[0])
        inner = ops.expert_linear(x, self.gate_up, groups, gate=True)  # [tokens * picks, width]
        outputs = ops.expert_linear(step.parallel.gather(inner), self.down, groups)
        return _mix(step, outputs, weights)


@dataclass(frozen=True, kw_only=True)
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

    def forward(self, step: Step, x: Tensor) -> Tensor | Mixture:
        ops = step.ops
        logits = ops.linear(x, self.router, self.router_bias, torch.float32)
        weights, ids = ops.route(logits, None, self.routing)
        step.note_experts(ids)
        groups = ops.group(ids, self.down.shape[0])
        inner = ops.biased_expert_linear(x, self.gate_up, self.gate_up_bias, groups, self.limit)
        inner = step.parallel.gather(inner)
        outputs = ops.biased_expert_linear(inner, self.down, self.down_bias, groups)
        return _mix(step, outputs, weights)
