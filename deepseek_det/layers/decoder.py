"""The pre-norm decoder that every family shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.formats import Mixture

from .ops import Ops
from .step import Step


class Block(Protocol):
    def forward(self, ops: Ops, step: Step, layer: int, x: Tensor) -> Tensor | Mixture: ...


class Attention(Block, Protocol):
    def store(self, ops: Ops, step: Step, layer: int, x: Tensor) -> object: ...


@dataclass(frozen=True)
class DecoderLayer:
    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: Block


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    layers: tuple[DecoderLayer, ...]
    norm: Tensor
    head: Tensor
    norm_eps: float

    def forward(
        self, ops: Ops, step: Step, token_ids: Tensor, narrow: Callable[[], tuple[Step, Tensor]] | None = None
    ) -> Tensor:
        """The final hidden states [tokens, hidden].

        `narrow` gives the only rows that are wanted, and their step. The last layer then just stores the others' keys.
        """
        residual = ops.gather(F.embedding(token_ids, self.embedding))
        x = ops.rms_norm(residual, self.layers[0].attention_norm, self.norm_eps)
        next_norms = [*(layer.attention_norm for layer in self.layers[1:]), self.norm]
        for index, (layer, next_norm) in enumerate(zip(self.layers, next_norms, strict=True)):
            if narrow and index == len(self.layers) - 1:
                layer.attention.store(ops, step, index, x)
                step, rows = narrow()
                x, residual = x[rows], residual[rows]
            attended = layer.attention.forward(ops, step, index, x)
            x, residual = ops.add_rms_norm(attended, residual, layer.mlp_norm, self.norm_eps)
            x, residual = ops.add_rms_norm(layer.mlp.forward(ops, step, index, x), residual, next_norm, self.norm_eps)
        return x

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.gather(ops.linear(hidden, self.head, out_dtype=torch.float32))
