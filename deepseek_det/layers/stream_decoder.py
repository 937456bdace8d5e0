"""A decoder with several residual streams, which gates mix around every block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deepseek_det_kernels.compressed_format import STREAMS, StreamGate
from deepseek_det_kernels.formats import Streams, Weight

from ..distributed.parallel import Parallel
from .cache_spec import ROUTED_EXPERTS, BufferSpec, CacheSpec
from .clamped_mlp import ClampedExpertMlp
from .compressed_attention import CompressedAttention
from .decoder import Decoder, InputMixer
from .ops import Ops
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
class StreamMixer(InputMixer):
    """Adds the embedding's projection to that of each stream. `projection` is the streams'."""

    embedding_projection: Weight

    def forward(self, step: Step, embedded: Tensor, previous: Tensor) -> Tensor:
        def projected(x: Tensor, norm: Tensor, weight: Weight) -> Tensor:
            x = step.ops.linear(step.ops.rms_norm(x, norm, self.norm_eps), weight)
            return step.parallel.gather(x)

        tokens, hidden = embedded.shape
        streams = previous[:, hidden:].reshape(-1, hidden)
        streams = projected(streams, self.hidden_norm, self.projection).view(tokens, STREAMS, -1)
        embedded = projected(embedded, self.embedding_norm, self.embedding_projection)
        return streams + embedded[:, None]


@dataclass(frozen=True, kw_only=True)
class StreamDecoder(Decoder):
    layers: tuple[StreamLayer, ...]  # type: ignore[assignment]
    head_gate: StreamGate
    returns_streams: bool = False  # behind the hidden state, in the same row

    @property
    def output_width(self) -> int:
        return len(self.norm) * (1 + STREAMS * self.returns_streams)

    def before_prediction(self) -> "StreamDecoder":
        return replace(self, returns_streams=True)

    def _streams(self, step: Step, token_ids: Tensor, previous: Tensor | None) -> Streams:
        x = self._inputs(step, token_ids, previous).residual
        return Streams(x if x.dim() == 3 else x[:, None].repeat(1, STREAMS, 1))

    def store(self, step: Step, token_ids: Tensor, previous: Tensor) -> None:
        layer = self.layers[0]
        streams = self._streams(step, token_ids, previous)
        x, _ = step.ops.v4.read_streams(streams, layer.attention_gate)
        layer.attention.store(step, x)

    def forward(
        self, steps: Sequence[Step], token_ids: Tensor, previous: Tensor | None = None
    ) -> Tensor:
        streams = self._streams(steps[0], token_ids, previous)
        for layer, step in zip(self.layers, steps, strict=True):
            streams = layer.forward(step, streams, token_ids)
        hidden, streams = steps[-1].ops.v4.read_streams(streams, self.head_gate)
        return torch.cat([hidden, streams.values.flatten(1)], 1) if self.returns_streams else hidden

    def logits(self, ops: Ops, parallel: Parallel, hidden: Tensor) -> Tensor:
        return super().logits(ops, parallel, hidden[:, : len(self.norm)].contiguous())
