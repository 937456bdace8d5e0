"""A decoder layer that records its operations, in the server and in the patched trainer alike.

The traced sequence has a KV pool of its own, in which position p has the slot p + 1.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from deepseek_det_kernels.formats import HiddenState, IndexOperands, Mixture, NgramTable

from ..config.model_config import ModelConfig
from ..layers.decoder import DecoderLayer
from ..layers.mlp import ExpertMlp
from ..layers.ops import Ops
from ..layers.residual import Residual
from ..layers.step import Step
from .names import WeightNames, module_of
from .records import layer_stage
from .traced_ops import TracedOps, first_choices
from .tracer import Tracer


class _TracedStep:
    """Stands in for a `Step`, whose attention does not go through its `Ops`."""

    def __init__(self, inner: Any, traced: TracedOps) -> None:
        self.ops = traced.as_ops()
        self._inner = inner
        self._traced = traced
        self._record = traced.tracer.record
        self._slots = slice(traced.tracer.chunk.start + 1, traced.tracer.chunk.stop + 1)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def store(
        self, q: Tensor, k: Tensor, v: Tensor, v_norm: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        q = self._inner.store(q, k, v, v_norm, eps)
        traced = self._traced
        cache = self._inner.cache
        if v_norm is not None:
            traced.record_at(cache.values[self._slots], v_norm)
        self._record(f"{traced.block}: RoPE of queries", q, shares=traced.ranks)
        keys = cache.keys[self._slots]
        self._record(f"{traced.block}: RoPE of keys", keys, shares=traced.key_shares)
        return q

    def attend(
        self, q: Tensor, scale: float, q_rot: Tensor | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        out = self._inner.attend(q, scale, q_rot, sinks)
        self._traced.record_attention(out, sinks)
        return out

    def attend_sparse(
        self, q: Tensor, scale: float, q_rot: Tensor, index: IndexOperands | None
    ) -> Tensor:
        out = self._inner.attend_sparse(q, scale, q_rot, index)
        if index is not None:
            slots = self._slots
            indexer = f"{self._traced.block}.indexer"
            parts = index.q_rot, index.q, index.k_rot[slots], index.k[slots]
            self._record(f"{indexer}: RoPE", torch.cat([part.flatten(1) for part in parts], 1))
            counts = torch.arange(slots.start, slots.stop, device=q.device)
            self._record(f"{indexer}: choice", first_choices(self._inner.chosen, counts))
        self._traced.record_attention(out)
        return out

    def attend_expanded(
        self, q: Tensor, q_rot: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> Tensor:
        out = self._inner.attend_expanded(q, q_rot, k, v, scale)
        self._record(f"{self._traced.block}: expanded attention", out, shares=self._traced.ranks)
        return out

    def look_up_ngrams(self, table: NgramTable, runs: range, dtype: torch.dtype) -> Tensor:
        rows = self._inner.look_up_ngrams(table, runs, dtype)
        self._traced.record_at(rows, table.values, table.scales, shares=self._traced.ranks)
        return rows


@dataclass(frozen=True)
class Recording:
    """What all the traced parts of one model share."""

    tracer: Tracer
    names: WeightNames
    config: ModelConfig

    def traced(self, ops: Ops) -> TracedOps:
        kv_heads = getattr(self.config.attention, "kv_heads", 1)
        return TracedOps(ops, self.tracer, self.names, kv_heads)


@dataclass(frozen=True, kw_only=True)
class TracedLayer(DecoderLayer):
    index: int
    recording: Recording

    @classmethod
    def of(cls, layer: DecoderLayer, index: int, recording: Recording) -> "TracedLayer":
        return cls(**vars(layer), index=index, recording=recording)

    def forward(self, step: Step, state: HiddenState) -> HiddenState:
        tracer = self.recording.tracer
        tracer.layer = self.index
        traced = self.recording.traced(step.ops)
        traced.sees_experts = not (isinstance(self.mlp, ExpertMlp) and self.mlp.is_dispatched)
        state = super().forward(cast(Step, _TracedStep(step, traced)), state)
        pending = state.pending
        output = (
            step.ops.combine(pending) if isinstance(pending, Mixture) else cast(Tensor, pending)
        )
        unseen = [] if traced.sees_experts else traced.names.under(traced.block)
        tracer.record(traced.block, output, unseen)
        joined = step.ops.join_copies(state) if self.mlp_input.copies else state.residual + output
        tracer.record(module_of(traced.block), joined, stage=layer_stage(self.index))
        tracer.layer = None
        return state


@dataclass(frozen=True)
class TracedResidual:
    """Stands in for the `Residual` through which the head reads its input."""

    inner: Residual
    recording: Recording

    def block_input(self, ops: Ops, state: HiddenState) -> tuple[Tensor, HiddenState]:
        return self.inner.block_input(self.recording.traced(ops).as_ops(), state)
