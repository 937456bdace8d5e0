"""Attention layers. A rank computes its own heads, then its own columns of the output."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from deepseek_det_kernels.formats import IndexOperands
from deepseek_det_kernels.weight_formats import Weight

from .cache_spec import KEYS, VALUES, BufferSpec, CacheSpec
from .indexer import Indexer, SparseStep
from .step import AttnForwardMethod, Step


def _own_heads(step: Step, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    rows = step.parallel.all_inputs(x, step.ops.encoder(weight))
    return step.ops.linear(rows, weight, bias)


def _project_output(step: Step, out: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    all_heads = step.parallel.gather_input(out.flatten(1), step.ops.encoder(weight))
    return step.parallel.gather_output(step.ops.linear(all_heads, weight, bias))


class LatentQueries(NamedTuple):
    q_nope: Tensor
    q_pe: Tensor
    indexed: IndexOperands | None


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    down: Weight  # q_proj or q_a_proj, stacked on kv_a_proj_with_mqa
    q_norm: Tensor | None
    q_up: Weight | None
    kv_norm: Tensor
    kv_up: Tensor  # [heads, qk_nope_head_dim + v_head_dim, kv_lora_rank]
    output: Weight
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    scale: float
    norm_eps: float
    is_sparse: bool = False
    indexer: Indexer | None = None  # a sparse layer without one reuses the last choice of keys

    def cache_spec(self, dtype: torch.dtype) -> CacheSpec:
        latent = BufferSpec(VALUES, 1, self.kv_up.shape[2], dtype)
        keys = BufferSpec(KEYS, 1, self.qk_rope_head_dim, dtype)
        return CacheSpec((latent, keys, *(self.indexer.buffers(dtype) if self.indexer else ())))

    def store(self, step: Step, x: Tensor) -> LatentQueries:
        """Keep the keys, and return the queries."""
        ops = step.ops
        heads, _, kv_lora_rank = self.kv_up.shape
        if self.q_up is None:  # then `down` has this rank's heads
            projected = _own_heads(step, x, self.down)
        else:
            projected = step.parallel.all_tokens(ops.linear(x, self.down))
        q_width = projected.shape[1] - kv_lora_rank - self.qk_rope_head_dim
        q, latent, k_pe = projected.split([q_width, kv_lora_rank, self.qk_rope_head_dim], 1)
        index = None
        if self.q_norm is not None and self.q_up is not None:
            q_latent = ops.rms_norm(q, self.q_norm, self.norm_eps)
            q = ops.linear(q_latent, self.q_up)
            index = self.indexer.store(step, x, q_latent) if self.indexer else None
        q = q.unflatten(1, (heads, -1))  # [tokens, heads, qk_head_dim]
        q_nope, q_pe = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], 2)
        q_pe = step.store(q_pe, k_pe[:, None], latent[:, None], self.kv_norm, self.norm_eps)
        return LatentQueries(q_nope, q_pe, index)

    def attend(self, step: Step, queries: LatentQueries) -> Tensor:
        """Return each head's output, for the rows that are wanted."""
        ops = step.ops
        nope = self.qk_nope_head_dim
        q_nope, q_pe, index = queries
        del queries
        if step.wanted is not None:
            rows, narrowed = step.wanted
            if self.is_sparse and index is None:
                cast(SparseStep, narrowed).chosen.copy_(cast(SparseStep, step).chosen[rows])
            step = narrowed
            q_nope = q_nope[rows]
            q_pe = q_pe[rows]
            index = index and index.take(rows)
        if step.method is AttnForwardMethod.MLA:
            q_latent = ops.head_product(q_nope, self.kv_up[:, :nope])
            del q_nope
            if not self.is_sparse:
                out_latent = step.attend(q_latent, self.scale, q_pe)
            else:
                out_latent = cast(SparseStep, step).attend_sparse(q_latent, self.scale, q_pe, index)
            del q_latent  # a long prompt's are a gigabyte each
            return ops.head_product(out_latent, self.kv_up[:, nope:].mT)
        expanded = ops.linear(step.latents(), self.kv_up.flatten(0, 1))
        expanded = expanded.unflatten(1, (len(self.kv_up), -1))  # [keys, heads, dim]
        k_nope = expanded[..., :nope]
        v = expanded[..., nope:]
        return step.attend_expanded(q_nope, q_pe, k_nope, v, self.scale)

    def forward(self, step: Step, x: Tensor, entries: object = None) -> tuple[Tensor, None]:
        out = self.attend(step, self.store(step, x))
        narrowed = step if step.wanted is None else step.wanted.step
        return _project_output(narrowed, out, self.output), None


@dataclass(frozen=True, kw_only=True)
class GroupedAttention:
    qkv: Weight
    output: Weight
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: Tensor | None = None
    output_bias: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    norm_eps: float = 0.0
    window: int = 0
    sinks: Tensor | None = None

    def cache_spec(self, dtype: torch.dtype) -> CacheSpec:
        values = BufferSpec(VALUES, self.kv_heads, self.head_dim, dtype)
        return CacheSpec((values, values._replace(name=KEYS)), self.window)

    def store(self, step: Step, x: Tensor) -> Tensor:
        """Keep the keys and values, and return the queries."""
        ops = step.ops
        qkv = _own_heads(step, x, self.qkv, self.qkv_bias).unflatten(1, (-1, self.head_dim))
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
        if self.q_norm is not None and self.k_norm is not None:
            q = ops.rms_norm(q, self.q_norm, self.norm_eps)
            k = ops.rms_norm(k, self.k_norm, self.norm_eps)
        return step.store(q, k, v)

    def forward(self, step: Step, x: Tensor, entries: object = None) -> tuple[Tensor, None]:
        q = self.store(step, x)  # [tokens, heads, head_dim]
        if step.wanted is not None:
            rows, step = step.wanted
            q = q[rows]
        out = step.attend(q, self.scale, sinks=self.sinks)
        return _project_output(step, out, self.output, self.output_bias), None
