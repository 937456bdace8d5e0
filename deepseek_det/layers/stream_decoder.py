"""A decoder with several residual streams, which gates mix around every block."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from deepseek_det_kernels.compressed_format import STREAMS, StreamGate
from deepseek_det_kernels.formats import Streams

from .cache_spec import ROUTED_EXPERTS, BufferSpec, CacheSpec
from .clamped_mlp import ClampedExpertMlp
from .compressed_attention import CompressedAttention
from .decoder import Decoder
from .step import Step


@dataclass(frozen=True, kw_only=True)
class StreamLayer:
    attention_gate: StreamGate
    attention: CompressedAttention
    mlp_gate: StreamGate
    mlp: ClampedExpertMlp

    def cache_spec(self, dtype: torch.dtype, routed_experts: bool = False) -> CacheSpec:
        spec = self.attention.cache_spec(dtype)
        experts = BufferSpec(ROUTED_EXPERTS, 1, self.mlp.routing.top_k, torch.int16)
        return spec.with_buffer(experts) if routed_experts else spec

    def forward(self, step: Step, streams: Streams, token_ids: Tensor) -> Streams:
        read_streams = step.ops.v4.read_streams
        x, streams = read_streams(streams, self.attention_gate)
        output = self.attention.forward(step, x)
        if step.wanted is not None and streams.gates is not None:
            rows, step = step.wanted
            streams = Streams(streams.values[rows], streams.gates[rows])
            output = output[rows]
            token_ids = token_ids[rows]
        x, streams = read_streams(streams._replace(output=output), self.mlp_gate)
        routed = self.mlp.routed(step, x, token_ids)
        return streams._replace(output=routed, shared=self.mlp.shared(step, x))


@dataclass(frozen=True, kw_only=True)
class StreamDecoder(Decoder):
    layers: tuple[StreamLayer, ...]  # type: ignore[assignment]
    head_gate: StreamGate

    def forward(
        self, steps: Sequence[Step], token_ids: Tensor, previous: Tensor | None = None
    ) -> Tensor:
        embedded = self._inputs(steps[0], token_ids, previous).residual
        streams = Streams(embedded[:, None].repeat(1, STREAMS, 1))
        for layer, step in zip(self.layers, steps, strict=True):
            streams = layer.forward(step, streams, token_ids)
        hidden, _ = steps[-1].ops.v4.read_streams(streams, self.head_gate)
        return hidden
