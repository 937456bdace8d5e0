"""Attention layers. A rank computes its own heads, then its own columns of the output."""

from dataclasses import dataclass

from torch import Tensor

from deepseek_det_kernels.formats import Weight

from .ops import Ops
from .step import AttnForwardMethod, Step

LATENT_NORM_EPS = 1e-6  # DeepSeek's two latent norms ignore rms_norm_eps


@dataclass(frozen=True)
class LatentAttention:
    down: Weight  # q_proj or q_a_proj, stacked on kv_a_proj_with_mqa
    q_norm: Tensor | None
    q_up: Weight | None
    kv_norm: Tensor
    kv_up: Tensor  # [heads, nope_dim + v_dim, kv_lora_rank]
    output: Weight
    nope_dim: int
    rope_dim: int
    scale: float

    def store(self, ops: Ops, step: Step, layer: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """Keep the keys, and return the queries' two parts."""
        heads, _, rank = self.kv_up.shape
        projected = ops.linear(x, self.down)
        q, latent, k_pe = projected.split([projected.shape[1] - rank - self.rope_dim, rank, self.rope_dim], 1)
        if self.q_norm is not None and self.q_up is not None:
            q = ops.linear(ops.rms_norm(q, self.q_norm, LATENT_NORM_EPS), self.q_up)
        q_nope, q_pe = q.unflatten(1, (heads, -1)).split([self.nope_dim, self.rope_dim], 2)  # [tokens, heads, dim]
        return q_nope, step.store(layer, q_pe, k_pe[:, None], latent[:, None], self.kv_norm, LATENT_NORM_EPS)

    def forward(self, ops: Ops, step: Step, layer: int, x: Tensor) -> Tensor:
        (q_nope, q_pe), heads = self.store(ops, step, layer, x), len(self.kv_up)
        if step.method is AttnForwardMethod.MLA:
            q_latent = ops.head_product(q_nope, self.kv_up[:, : self.nope_dim])  # [tokens, heads, rank]
            out = ops.head_product(step.attend(layer, q_latent, self.scale, q_pe), self.kv_up[:, self.nope_dim :].mT)
        else:
            expanded = ops.linear(step.latents(layer), self.kv_up.flatten(0, 1)).unflatten(1, (heads, -1))
            k_nope, v = expanded[..., : self.nope_dim], expanded[..., self.nope_dim :]  # [keys, heads, dim]
            out = step.attend_expanded(layer, q_nope, q_pe, k_nope, v, self.scale)
        return ops.gather(ops.linear(ops.gather(out.flatten(1)), self.output))


@dataclass(frozen=True)
class GroupedAttention:
    qkv: Weight
    output: Weight
    heads: int
    head_dim: int
    scale: float
    qkv_bias: Tensor | None = None
    output_bias: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    norm_eps: float = 0.0
    window: int = 0
    sinks: Tensor | None = None

    def store(self, ops: Ops, step: Step, layer: int, x: Tensor) -> Tensor:
        """Keep the keys and values, and return the queries."""
        qkv = ops.linear(x, self.qkv, self.qkv_bias).unflatten(1, (-1, self.head_dim))
        kv_heads = (qkv.shape[1] - self.heads) // 2
        q, k, v = qkv.split([self.heads, kv_heads, kv_heads], 1)  # [tokens, heads, head_dim]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = ops.rms_norm(q, self.q_norm, self.norm_eps), ops.rms_norm(k, self.k_norm, self.norm_eps)
        return step.store(layer, q, k, v)

    def forward(self, ops: Ops, step: Step, layer: int, x: Tensor) -> Tensor:
        out = step.attend(layer, self.store(ops, step, layer, x), self.scale, window=self.window, sinks=self.sinks)
        return ops.gather(ops.linear(ops.gather(out.flatten(1)), self.output, self.output_bias))
