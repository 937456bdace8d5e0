"""The input of an MTP layer: a token's embedding, joined with the hidden state before it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepseek_det_kernels.formats import HC_COPIES
from deepseek_det_kernels.weight_formats import Weight

from .step import Step


@dataclass(frozen=True, kw_only=True)
class MtpInput:
    """V3's form: one projection of the two, side by side."""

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
class HyperConnectedMtpInput(MtpInput):
    """V4's form: each copy of the residual is projected, and the embedding's projection added."""

    embedding_projection: Weight

    def forward(self, step: Step, embedded: Tensor, previous: Tensor) -> Tensor:
        def projected(x: Tensor, norm: Tensor, weight: Weight) -> Tensor:
            x = step.ops.linear(step.ops.rms_norm(x, norm, self.norm_eps), weight)
            return step.parallel.gather(x)

        tokens, hidden = embedded.shape
        copies = previous[:, hidden:].reshape(-1, hidden)
        copies = projected(copies, self.hidden_norm, self.projection).view(tokens, HC_COPIES, -1)
        embedded = projected(embedded, self.embedding_norm, self.embedding_projection)
        return copies + embedded[:, None]
