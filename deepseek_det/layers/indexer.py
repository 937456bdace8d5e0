"""DeepSeek Sparse Attention's indexer, which picks the keys that a token attends to.

A score is summed over all of its heads, so every rank computes the whole of it.
"""

from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from deepseek_det_kernels.formats import IndexOperands, Weight

from .cache_spec import INDEX_KEYS, INDEX_ROTARY_KEYS, BufferSpec
from .step import Step

KEY_NORM_EPS = 1e-6


class SparseStep(Step, Protocol):
    def store_index(
        self, q: Tensor, k: Tensor, weights: Tensor, interleaved: bool
    ) -> IndexOperands:
        """Rotate the first part of each query and key, and keep the keys."""

    def attend_sparse(self, q: Tensor, scale: float, q_rot: Tensor, index: IndexOperands) -> Tensor:
        """As `attend`, to the keys that score highest."""


@dataclass(frozen=True, kw_only=True)
class Indexer:
    q_up: Weight
    key: Weight
    key_norm: Tensor
    key_norm_bias: Tensor
    head_weights: Tensor
    rope_dim: int
    interleaved: bool

    def buffers(self, dtype: torch.dtype) -> tuple[BufferSpec, ...]:
        rotary = BufferSpec(INDEX_ROTARY_KEYS, 1, self.rope_dim, dtype)
        return rotary, BufferSpec(INDEX_KEYS, 1, len(self.key_norm) - self.rope_dim, dtype)

    def store(self, step: Step, x: Tensor, q_latent: Tensor) -> IndexOperands:
        """The scores' positive scale is left out, as it changes no choice."""
        ops = step.ops
        q = ops.linear(q_latent, self.q_up).unflatten(1, (len(self.head_weights), -1))
        k = ops.layer_norm(ops.linear(x, self.key), self.key_norm, self.key_norm_bias, KEY_NORM_EPS)
        weights = ops.linear(x, self.head_weights, out_dtype=torch.float32)
        return cast(SparseStep, step).store_index(q, k[:, None], weights, self.interleaved)
