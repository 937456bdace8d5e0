"""Feed-forward layers. A rank computes its own columns of each product."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from deepseek_det_kernels.formats import Mixture, Routing, Weight
from deepseek_det_kernels.mxfp4_format import Mxfp4Weight

from ..distributed.dispatch import Gather
from .ops import Ops
from .step import Step


def mix(step: Step, outputs: Tensor, weights: Tensor) -> Tensor | Mixture:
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


def _gated_experts(
    ops: Ops, gate_up: Weight, down: Weight, x: Tensor, ids: Tensor, gather: Gather
) -> Tensor:
    """This rank's columns of a row for each pick."""
    groups = ops.group(ids, down.shape[0])
    inner = ops.expert_linear(x, gate_up, groups, gate=True)  # [tokens * picks, width]
    return ops.expert_linear(gather(inner), down, groups)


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

    def _outputs(self, step: Step, x: Tensor, ids: Tensor) -> Tensor:
        return _gated_experts(step.ops, self.gate_up, self.down, x, ids, step.parallel.gather)

    def forward(self, step: Step, x: Tensor) -> Tensor | Mixture:
        ops = step.ops
        logits = ops.linear(x, self.router, out_dtype=torch.float32)
        weights, ids = ops.route(logits, self.choice_bias, self.routing)
        step.note_experts(ids[:, : self.routing.top_k])
        return mix(step, self._outputs(step, x, ids), weights)


@dataclass(frozen=True, kw_only=True)
class DispatchedExpertMlp(ExpertMlp):
    """`gate_up` and `down` hold this rank's routed experts. The shared parts stay at home."""

    shared_gate_up: Weight | None
    shared_down: Weight | None

    def _outputs(self, step: Step, x: Tensor, ids: Tensor) -> Tensor:
        count = len(self.router)
        top_k = self.routing.top_k
        routed = partial(_gated_experts, step.ops, self.gate_up, self.down)
        outputs = step.parallel.dispatch(x, ids[:, :top_k], count, routed)
        if self.shared_gate_up is not None and self.shared_down is not None:
            parts = ids[:, top_k:] - count
            shared = _gated_experts(
                step.ops, self.shared_gate_up, self.shared_down, x, parts, step.parallel.gather
            )
            outputs = torch.cat([outputs, shared.unflatten(0, parts.shape)], 1)
        return outputs.flatten(0, 1)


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
    is_dispatched: bool = False  # whether the stacks hold only this rank's experts

    def _experts(self, ops: Ops, x: Tensor, ids: Tensor, gather: Gather) -> Tensor:
        groups = ops.group(ids, self.down.shape[0])
        inner = ops.biased_expert_linear(x, self.gate_up, self.gate_up_bias, groups, self.limit)
        return ops.biased_expert_linear(gather(inner), self.down, self.down_bias, groups)

    def forward(self, step: Step, x: Tensor) -> Tensor | Mixture:
        ops = step.ops
        logits = ops.linear(x, self.router, self.router_bias, torch.float32)
        weights, ids = ops.route(logits, None, self.routing)
        step.note_experts(ids)
        if self.is_dispatched:
            experts = partial(self._experts, ops)
            outputs = step.parallel.dispatch(x, ids, len(self.router), experts).flatten(0, 1)
        else:
            outputs = self._experts(ops, x, ids, step.parallel.gather)
        return mix(step, outputs, weights)
