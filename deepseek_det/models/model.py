"""A loaded model: its weights, and all that it runs with."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deepseek_det_kernels.formats import Rotary

from ..config.model_config import AttentionConfig, GroupedAttentionConfig, ModelConfig
from ..distributed.parallel import Parallel
from ..layers.cache_spec import CacheSpec
from ..layers.decoder import Decoder
from ..layers.ops import Ops
from ..weights.table import WeightTable
from .blocks import key_heads


@dataclass(frozen=True, kw_only=True)
class Model:
    config: ModelConfig
    weights: WeightTable
    decoder: Decoder
    ops: Ops
    parallel: Parallel
    rotary: Rotary
    token_classes: Tensor | None = None  # what Engram hashes of each token id
    draft: "Model | None" = None  # that guesses its tokens, and keeps keys in the same slots

    @property
    def device(self) -> torch.device:
        return self.weights.device

    @property
    def dtype(self) -> torch.dtype:
        return self.weights.dtype

    @property
    def dispatches(self) -> bool:
        """Whether its tokens travel to their experts' ranks."""
        return self.config.experts is not None and self.weights.expert_shard is not None

    @property
    def attention(self) -> AttentionConfig:
        """The attention's config, with this rank's share of the heads."""
        whole = self.config.attention
        shard = self.weights.shard
        heads = whole.heads // shard.size
        if not isinstance(whole, GroupedAttentionConfig):
            return replace(whole, heads=heads)
        return replace(whole, heads=heads, kv_heads=len(key_heads(shard, whole.kv_heads)))

    def cache_specs(self, routed_experts: bool = False) -> list[CacheSpec]:
        return [layer.cache_spec(self.dtype, routed_experts) for layer in self.decoder.layers]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(self.ops, self.parallel, hidden)
