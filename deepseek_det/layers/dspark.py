"""DSpark: a few layers that guess a block of tokens in one pass.

The block is a request's last token and then noise tokens, which all see one another. They also see
a window of earlier keys, which are projected from the served model's hidden states.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.weight_formats import Weight

from ..distributed.parallel import Parallel
from .decoder import Decoder
from .ops import Ops
from .step import Step


@dataclass(frozen=True, kw_only=True)
class DsparkDecoder(Decoder):
    """DSpark's layers and heads. `forward` leaves out the norm, which only the logits need."""

    context_projection: Weight
    context_norm: Tensor
    norm: Tensor
    norm_eps: float
    markov_embedding: Tensor
    markov_head: Tensor
    confidence_head: Tensor  # [1, hidden + the Markov rank]

    @property
    def is_drafter(self) -> bool:
        return True

    def store(self, steps: Sequence[Step], token_ids: Tensor, previous: Tensor) -> None:
        """Keep every layer's keys for tokens that the served model has computed."""
        ops = steps[0].ops
        taps = previous[:, self.head.shape[1] :]
        x = steps[0].parallel.gather_output(ops.linear(taps, self.context_projection))
        x = ops.rms_norm(x, self.context_norm, self.norm_eps)
        for layer, step in zip(self.layers, steps, strict=True):
            layer.attention.store(step, x)

    def logits(self, ops: Ops, parallel: Parallel, hidden: Tensor) -> Tensor:
        """The logits without the bias that follows from the token before."""
        return super().logits(ops, parallel, ops.rms_norm(hidden, self.norm, self.norm_eps))

    def markov_bias(self, ops: Ops, parallel: Parallel, token_ids: Tensor) -> Tensor:
        """What each token adds to the logits of the token after it."""
        embedded = F.embedding(token_ids, self.markov_embedding)
        return parallel.gather(ops.linear(embedded, self.markov_head, out_dtype=torch.float32))

    def confidences(self, ops: Ops, hidden: Tensor, token_ids: Tensor) -> Tensor:
        """The chance that the guess after each token is accepted, if that token was."""
        features = torch.cat([hidden, F.embedding(token_ids, self.markov_embedding)], 1)
        return ops.linear(features, self.confidence_head, out_dtype=torch.float32)[:, 0].sigmoid()
