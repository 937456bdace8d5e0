"""DeepSeek Sparse Attention's indexer, which picks the keys that a token attends to.

A score is summed over all of its heads, so every rank computes the whole of it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from deepseek_det_kernels.formats import IndexOperands, Rotary
from deepseek_det_kernels.weight_formats import Weight

from .cache_spec import INDEX_KEYS, INDEX_ROTARY_KEYS, BufferSpec
from .ops import Ops
from .step import Step

KEY_NORM_EPS = 1e-6


class IndexCache(NamedTuple):
    """Where a step's index keys go, and the operations that put them there."""

    ops: Ops
    buffers: dict[str, Tensor]
    rotary: Rotary
    positions: Tensor
    slots: Tensor


class SparseStep(Step, Protocol):
    def index_cache(self) -> IndexCache: ...

    @property
    def chosen(self) -> Tensor:
        """The slots [tokens, top_k] that the latest indexer chose."""

    def attend_sparse(
        self, q: Tensor, scale: float, q_rot: Tensor, index: IndexOperands | None
    ) -> Tensor:
        """Attend to the keys that score highest or, without `index`, to those already `chosen`."""


@dataclass(frozen=True, kw_only=True)
class Indexer:
    q_up: Weight
    key: Weight
    key_norm: Tensor
    key_norm_bias: Tensor
    head_weights: Tensor
    rope_dim: int
    interleaved: bool
    rounds: bool

    def buffers(self, dtype: torch.dtype) -> tuple[BufferSpec, ...]:
        rotary = BufferSpec(INDEX_ROTARY_KEYS, 1, self.rope_dim, dtype)
        return rotary, BufferSpec(INDEX_KEYS, 1, len(self.key_norm) - self.rope_dim, dtype)

    def store(self, step: Step, x: Tensor, q_latent: Tensor) -> IndexOperands:
        """The scores' positive scale is left out, as it changes no choice."""
        ops = step.ops
        q = ops.linear(q_latent, self.q_up).unflatten(1, (len(self.head_weights), -1))
        k = ops.layer_norm(ops.linear(x, self.key), self.key_norm, self.key_norm_bias, KEY_NORM_EPS)
        weights = ops.linear(x, self.head_weights, out_dtype=torch.float32)
        k, weights = step.parallel.all_tokens_of((k, weights))
        return self._keep(cast(SparseStep, step).index_cache(), q, k[:, None], weights)

    def _keep(self, cache: IndexCache, q: Tensor, k: Tensor, weights: Tensor) -> IndexOperands:
        """RoPE turns the first part of each query and key."""
        keys = cache.buffers[INDEX_KEYS]
        rotary_keys = cache.buffers[INDEX_ROTARY_KEYS]
        dims = [self.rope_dim, keys.shape[2]]
        q_rot, q = q.split(dims, 2)
        k_rot, k = k.split(dims, 2)
        q_rot = cache.ops.rope_and_cache(
            q_rot,
            k_rot,
            k,
            rotary=cache.rotary._replace(interleaved=self.interleaved),
            positions=cache.positions,
            slots=cache.slots,
            k_cache=rotary_keys,
            v_cache=keys,
        )
        index = IndexOperands(q, q_rot, weights, keys, rotary_keys)
        if self.rounds:
            cache.ops.round_index(index, cache.slots)
        return index
