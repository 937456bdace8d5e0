"""Feed-forward layers. A rank computes its own columns of each product."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from deepseek_det_kernels.formats import SWIGLU, Activation, HashRouting, Mixture, Routing
from deepseek_det_kernels.weight_formats import Weight

from ..distributed.dispatch import Gather
from .ops import Ops
from .step import Step


@dataclass(frozen=True, kw_only=True)
class GatedWeights:
    """The weights of an MLP, or of a stack of experts."""

    gate_up: Weight  # [..., 2 * width, hidden]
    down: Weight  # [..., hidden, width]
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: Activation = SWIGLU


@dataclass(frozen=True, kw_only=True)
class DenseMlp(GatedWeights):
    routing: None = None

    def own_columns(self, step: Step, x: Tensor) -> Tensor:
        ops = step.ops
        inner = ops.activate(ops.linear(x, self.gate_up, self.gate_up_bias), self.activation)
        return ops.linear(step.parallel.gather(inner), self.down, self.down_bias)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        return step.parallel.gather(self.own_columns(step, x))


class ExpertStack(GatedWeights):
    def outputs(self, ops: Ops, x: Tensor, ids: Tensor, gather: Gather) -> Tensor:
        """This rank's columns of a row for each pick."""
        groups = ops.group(ids, self.down.shape[0])
        inner = ops.expert_linear(x, self.gate_up, groups, self.activation, self.gate_up_bias)
        return ops.expert_linear(gather(inner), self.down, groups, None, self.down_bias)


@dataclass(frozen=True, kw_only=True)
class ExpertMlp:
    """A mixture of experts.

    A shared expert in the routed ones' format is cut into parts of their size, which every token
    picks, so that one launch computes both. In another format it is `shared`.
    """

    router: Tensor  # [routed experts, hidden]
    routing: Routing
    experts: ExpertStack
    router_bias: Tensor | None = None
    choice_bias: Tensor | None = None  # moves the choice of experts, and not their weights
    hash_table: Tensor | None = None  # each token id's experts, which the router only weighs
    shared: DenseMlp | None = None
    # If tokens travel, `experts` has only this rank's routed ones, and the parts stay at home.
    is_dispatched: bool = False
    shared_parts: ExpertStack | None = None

    def _outputs(self, step: Step, x: Tensor, ids: Tensor) -> Tensor:
        """This rank's columns of [tokens * picks, hidden]."""
        gather = step.parallel.gather
        if not self.is_dispatched:
            return self.experts.outputs(step.ops, x, ids, gather)
        count = len(self.router)
        top_k = self.routing.top_k
        routed = partial(self.experts.outputs, step.ops)
        outputs = step.parallel.dispatch(x, ids[:, :top_k], count, routed)
        if self.shared_parts:
            parts = ids[:, top_k:] - count
            shared = self.shared_parts.outputs(step.ops, x, parts, gather)
            outputs = torch.cat([outputs, shared.unflatten(0, parts.shape)], 1)
        return outputs.flatten(0, 1)

    def forward(self, step: Step, x: Tensor) -> Tensor | Mixture:
        """The sum over experts is left to the next kernel, unless ranks must gather it first."""
        ops = step.ops
        logits = ops.linear(x, self.router, self.router_bias, torch.float32)
        hashed = None if self.hash_table is None else HashRouting(self.hash_table, step.token_ids)
        weights, ids = ops.route(logits, self.choice_bias, self.routing, hashed)
        step.note_experts(ids[:, : self.routing.top_k])
        outputs = self._outputs(step, x, ids)
        shared = self.shared.own_columns(step, x) if self.shared else None
        if ops.takes_mixtures and step.parallel.shard.size == 1:
            return Mixture(outputs, weights, shared)
        total = ops.combine(outputs, weights)
        return step.parallel.gather(total if shared is None else total + shared)
