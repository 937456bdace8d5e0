"""Feed-forward layers. A rank computes its own columns of each product."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from deepseek_det_kernels.branch import Branch
from deepseek_det_kernels.formats import SWIGLU, Activation, HashRouting, Mixture, Routing
from deepseek_det_kernels.weight_formats import Rows, Weight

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

    def own_columns(self, step: Step, x: Rows) -> Tensor:
        ops = step.ops
        inner = ops.activate(ops.linear(x, self.gate_up, self.gate_up_bias), self.activation)
        whole = step.parallel.gather_input(inner, ops.encoder(self.down))
        return ops.linear(whole, self.down, self.down_bias)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        rows = step.parallel.all_inputs(x, step.ops.encoder(self.gate_up))
        return step.parallel.gather_output(self.own_columns(step, rows))


class ExpertStack(GatedWeights):
    def outputs(self, ops: Ops, x: Rows, ids: Tensor, gather: Gather) -> Tensor:
        """This rank's columns of a row for each pick."""
        groups = ops.group(ids, self.down.shape[0])
        inner = ops.expert_linear(x, self.gate_up, groups, self.activation, self.gate_up_bias)
        whole = gather(inner, ops.encoder(self.down))
        return ops.expert_linear(whole, self.down, groups, None, self.down_bias)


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
    is_dispatched: bool = False  # whether tokens travel to the experts' ranks
    # With expert parallelism `experts` has only this rank's routed ones, and these stay at home.
    shared_parts: ExpertStack | None = None

    def _mixture(self, ops: Ops, x: Rows, ids: Tensor, weights: Tensor, gather: Gather) -> Mixture:
        """This rank's columns of each pick's output, on a rank that has all the experts."""
        return Mixture(self.experts.outputs(ops, x, ids, gather), weights, ids, len(self.router))

    def _dispatched(self, step: Step, x: Tensor, ids: Tensor, weights: Tensor) -> Mixture:
        """This rank's columns of the outputs, with expert parallelism."""
        ops = step.ops
        dispatcher = step.parallel.dispatcher
        count = len(self.router)
        top_k = self.routing.top_k
        routed = partial(self.experts.outputs, ops)
        encode = ops.encoder(self.experts.gate_up)
        if dispatcher.sums_leaves:
            picks = ids[:, :top_k], weights[:, :top_k]
            rows = dispatcher.leaf_sums(x, *picks, count, routed, encode, ops.combine)
        else:
            rows = [dispatcher.run(x, ids[:, :top_k], count, routed, encode)]
        if self.shared_parts:
            parts = ids[:, top_k:] - count
            shared = self.shared_parts.outputs(ops, x, parts, step.parallel.gather_input)
            rows.append(shared.unflatten(0, parts.shape))
        outputs = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
        if dispatcher.sums_leaves:
            return Mixture(outputs.flatten(0, 1), weights.new_ones(outputs.shape[:2]))
        return Mixture(outputs.flatten(0, 1), weights, ids, count)

    def _pooled(self, step: Step, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """This rank's columns of the sums, where every rank has columns of every expert."""
        ops = step.ops

        def mix(rows: Rows, ids: Tensor, weights: Tensor, gather: Gather) -> Tensor:
            return ops.combine(self._mixture(ops, rows, ids, weights, gather))

        encode = ops.encoder(self.experts.gate_up)
        return step.parallel.dispatcher.pool(x, ids, weights, mix, encode)

    def _route(self, step: Step, x: Tensor) -> tuple[Tensor, Tensor]:
        """Route this rank's share of the tokens. Return all tokens' picks and their weights."""
        ops = step.ops
        parallel = step.parallel
        logits = ops.linear(x, self.router, self.router_bias, torch.float32)
        hashed = None
        if self.hash_table is not None:
            hashed = HashRouting(self.hash_table, parallel.own_tokens(step.token_ids))
        routes = ops.route(logits, self.choice_bias, self.routing, hashed)
        weights, ids, ranked = parallel.all_tokens_of(routes)
        step.note_experts(ranked)
        return ids, weights

    def forward(self, step: Step, x: Tensor) -> Tensor | Mixture:
        """The sum over experts is left to the next kernel, unless ranks must gather it first."""
        ops = step.ops
        parallel = step.parallel
        if self.shared or self.is_dispatched:  # their readers need other forms than the experts'
            rows: Rows = parallel.all_tokens(x)
        else:
            rows = parallel.all_inputs(x, ops.encoder(self.experts.gate_up))
        branch = Branch(x.device, is_allowed=parallel.shard.size == 1)  # no gather goes aside
        shared = None
        if self.shared:
            with branch.aside():
                shared = self.shared.own_columns(step, rows)
        ids, weights = self._route(step, x)
        if not self.is_dispatched:
            mixture = self._mixture(ops, rows, ids, weights, parallel.gather_input)
        elif parallel.dispatcher.holds_all_experts:
            total = self._pooled(step, cast(Tensor, rows), ids, weights)
            branch.join()
            return parallel.gather_output(total if shared is None else total + shared)
        else:
            mixture = self._dispatched(step, cast(Tensor, rows), ids, weights)
        branch.join()
        mixture = mixture._replace(shared=shared)
        if ops.takes_mixtures and parallel.shard.size == 1:
            return mixture
        return parallel.gather_output(ops.combine(mixture))
