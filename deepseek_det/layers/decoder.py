"""The pre-norm decoder that every family shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.formats import Mixture, Routing, Weight

from ..distributed.parallel import Parallel
from .cache_spec import ROUTED_EXPERTS, BufferSpec, CacheSpec
from .ops import Ops
from .step import Step


class Attention(Protocol):
    def cache_spec(self, dtype: torch.dtype) -> CacheSpec: ...

    def store(self, step: Step, x: Tensor) -> object:
        """Fill the cache, as `forward` would, without attending."""

    def forward(self, step: Step, x: Tensor) -> Tensor: ...


class Mlp(Protocol):
    @property
    def routing(self) -> Routing | None: ...

    def forward(self, step: Step, x: Tensor) -> Tensor | Mixture: ...


class HiddenState(NamedTuple):
    """The residual stream [tokens, hidden]. An addend waits, so that the next norm can fuse it."""

    residual: Tensor
    pending: Tensor | Mixture | None = None

    def normalized(self, ops: Ops, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The stream's norm, and the stream itself."""
        if self.pending is None:
            return ops.rms_norm(self.residual, weight, eps), self.residual
        return ops.add_rms_norm(self.pending, self.residual, weight, eps)


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: Mlp
    norm_eps: float

    def cache_spec(self, dtype: torch.dtype, routed_experts: bool = False) -> CacheSpec:
        """Routed experts are kept by slot, so that a cached prefix still knows its own."""
        spec = self.attention.cache_spec(dtype)
        routing = self.mlp.routing
        if routed_experts and routing:
            return spec.with_buffer(BufferSpec(ROUTED_EXPERTS, 1, routing.top_k, torch.int16))
        return spec

    def forward(self, step: Step, state: HiddenState) -> HiddenState:
        x, residual = state.normalized(step.ops, self.attention_norm, self.norm_eps)
        del state  # its pending addend may be a row for each pick
        if step.wanted is not None:  # the other rows only leave their keys
            self.attention.store(step, x)
            rows, step = step.wanted
            x = x[rows]
            residual = residual[rows]
        state = HiddenState(residual, self.attention.forward(step, x))
        x, residual = state.normalized(step.ops, self.mlp_norm, self.norm_eps)
        return HiddenState(residual, self.mlp.forward(step, x))


@dataclass(frozen=True, kw_only=True)
class InputMixer:
    """A prediction layer's input: a token's embedding, joined with the hidden state before it."""

    embedding_norm: Tensor
    hidden_norm: Tensor
    projection: Weight
    norm_eps: float

    def forward(self, step: Step, embedded: Tensor, previous: Tensor) -> Tensor:
        ops = step.ops
        embedded = ops.rms_norm(embedded, self.embedding_norm, self.norm_eps)
        previous = ops.rms_norm(previous, self.hidden_norm, self.norm_eps)
        return step.parallel.gather(ops.linear(torch.cat([embedded, previous], 1), self.projection))


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embedding: Tensor
    layers: tuple[DecoderLayer, ...]
    norm: Tensor
    head: Tensor
    norm_eps: float
    mixer: InputMixer | None = None  # reads `previous`, another decoder's hidden states

    @property
    def output_width(self) -> int:
        return len(self.norm)

    def before_prediction(self) -> "Decoder":
        """The same, with all that a prediction layer reads in its hidden states."""
        return self

    def _inputs(self, step: Step, token_ids: Tensor, previous: Tensor | None) -> HiddenState:
        x = step.parallel.gather(F.embedding(token_ids, self.embedding))
        if self.mixer and previous is not None:
            x = self.mixer.forward(step, x, previous)
        return HiddenState(x)

    def store(self, step: Step, token_ids: Tensor, previous: Tensor) -> None:
        """Fill the first layer's cache, which needs no attention."""
        layer = self.layers[0]
        state = self._inputs(step, token_ids, previous)
        x, _ = state.normalized(step.ops, layer.attention_norm, layer.norm_eps)
        layer.attention.store(step, x)

    def forward(
        self, steps: Sequence[Step], token_ids: Tensor, previous: Tensor | None = None
    ) -> Tensor:
        """The final hidden states [tokens, output_width]. `steps` has one for each layer."""
        states = [self._inputs(steps[0], token_ids, previous)]
        for layer, step in zip(self.layers, steps, strict=True):
            states.append(layer.forward(step, states.pop()))  # so that the layer can free it
        hidden, _ = states[0].normalized(steps[-1].ops, self.norm, self.norm_eps)
        return hidden

    def logits(self, ops: Ops, parallel: Parallel, hidden: Tensor) -> Tensor:
        return parallel.gather(ops.linear(hidden, self.head, out_dtype=torch.float32))
