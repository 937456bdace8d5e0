"""The decoder that every family shares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.compressed_format import Entries
from deepseek_det_kernels.formats import HiddenState, NgramTable
from deepseek_det_kernels.weight_formats import Weight

from ..distributed.parallel import Parallel
from .cache_spec import ROUTED_EXPERTS, BufferSpec, CacheSpec
from .engram import Engram
from .mlp import DenseMlp, ExpertMlp
from .mtp import MtpInput
from .ops import Ops
from .residual import Residual
from .step import Step

Mlp = DenseMlp | ExpertMlp


def weights_in(part: object) -> Iterator[Weight]:
    """The weights of a layer or of a part of one, without Engram's tables."""
    if isinstance(part, Weight):
        yield part
    elif is_dataclass(part):
        yield from weights_in(tuple(getattr(part, field.name) for field in fields(part)))
    elif isinstance(part, tuple) and not isinstance(part, NgramTable):
        for member in part:
            yield from weights_in(member)


class Attention(Protocol):
    def cache_spec(self, dtype: torch.dtype) -> CacheSpec: ...

    def store(self, step: Step, x: Tensor) -> object:
        """Fill the cache, as `forward` would, without attending."""

    def forward(
        self, step: Step, x: Tensor, entries: Entries | None
    ) -> tuple[Tensor, Entries | None]:
        """Store the keys of all rows. Return the wanted rows' output, and what they hand on.

        x and the output have only this rank's share of the tokens, as an MLP's do.
        """


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    attention_input: Residual
    attention: Attention
    mlp_input: Residual
    mlp: Mlp
    engram: Engram | None = None
    is_tapped: bool = False  # whether a drafter reads its input

    def cache_spec(self, dtype: torch.dtype, routed_experts: bool = False) -> CacheSpec:
        """Routed experts are kept by slot, so that a cached prefix still knows its own."""
        spec = self.attention.cache_spec(dtype)
        routing = self.mlp.routing
        if routed_experts and routing:
            return spec.with_buffer(BufferSpec(ROUTED_EXPERTS, 1, routing.top_k, torch.int16))
        return spec

    def forward(self, step: Step, state: HiddenState) -> HiddenState:
        if self.engram:
            state = self.engram.forward(step, state)
        x, state = self.attention_input.block_input(step.ops, state)
        if self.is_tapped:
            state = state.tapped()
        output, entries = self.attention.forward(step, x, state.entries)
        if step.wanted is not None:
            all_tokens = step.parallel.all_tokens
            rows, step = step.wanted
            state = state.with_rows(lambda x: step.parallel.own_tokens(all_tokens(x)[rows]))
        x, state = self.mlp_input.block_input(
            step.ops, state._replace(pending=output, entries=entries)
        )
        return state._replace(pending=self.mlp.forward(step, x))


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embedding: Tensor
    layers: tuple[DecoderLayer, ...]
    head_input: Residual
    head: Tensor
    mtp_input: MtpInput | None = None  # reads `previous`, the served decoder's output
    # For a drafter, these follow the hidden state in each output row:
    returned_copies: int = 0  # of the residual
    taps: tuple[int, ...] = ()  # the mean of the copies before these layers, or after the last

    @property
    def output_width(self) -> int:
        return self.head.shape[1] * (1 + self.returned_copies + len(self.taps))

    @property
    def is_drafter(self) -> bool:
        """Whether it reads the hidden states of a served decoder."""
        return self.mtp_input is not None

    def feeding_mtp(self) -> "Decoder":
        """The same decoder, with all that an MTP layer reads in its output."""
        return replace(self, returned_copies=self.head_input.copies)

    def feeding_dspark(self, taps: tuple[int, ...]) -> "Decoder":
        """The same decoder, with all that DSpark reads in its output."""
        layers = (replace(layer, is_tapped=at in taps) for at, layer in enumerate(self.layers))
        return replace(self, layers=tuple(layers), taps=taps)

    def _inputs(self, step: Step, token_ids: Tensor, previous: Tensor | None) -> HiddenState:
        parallel = step.parallel
        own_columns = F.embedding(token_ids, self.embedding)
        if self.mtp_input and previous is not None:
            x = self.mtp_input.forward(step, parallel.gather(own_columns), previous)
            return HiddenState(parallel.own_tokens(x))
        return HiddenState(parallel.gather_output(own_columns))

    def store(self, steps: Sequence[Step], token_ids: Tensor, previous: Tensor) -> None:
        """Fill an MTP layer's cache, which needs no attention."""
        (layer,) = self.layers
        (step,) = steps
        x, _ = layer.attention_input.block_input(step.ops, self._inputs(step, token_ids, previous))
        layer.attention.store(step, x)

    def forward(
        self, steps: Sequence[Step], token_ids: Tensor, previous: Tensor | None = None
    ) -> Tensor:
        """The final hidden states [tokens, output_width]. `steps` has one for each layer."""
        states = [self._inputs(steps[0], token_ids, previous)]
        for layer, step in zip(self.layers, steps, strict=True):
            states.append(layer.forward(step, states.pop()))  # so that the layer can free its input
        last = steps[-1].wanted.step if steps[-1].wanted else steps[-1]
        hidden, state = self.head_input.block_input(last.ops, states[0])
        if len(self.layers) in self.taps:
            state = state.tapped()
        extras = (state.residual.flatten(1),) if self.returned_copies else state.taps
        return last.parallel.all_tokens(torch.cat([hidden, *extras], 1) if extras else hidden)

    def logits(self, ops: Ops, parallel: Parallel, hidden: Tensor) -> Tensor:
        hidden = hidden[:, : self.head.shape[1]].contiguous()
        return parallel.gather(ops.linear(hidden, self.head, out_dtype=torch.float32))
