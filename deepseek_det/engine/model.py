"""A loaded model: its weights, and the ops and RoPE table that it runs with."""

from dataclasses import dataclass, replace

import torch

from deepseek_det_kernels.formats import Rotary

from ..layers.decoder import Decoder
from ..layers.ops import Ops
from ..models.blocks import key_heads
from ..models.config import AttentionConfig, ModelConfig
from ..models.weights import WeightTable


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    weights: WeightTable
    decoder: Decoder
    ops: Ops
    rotary: Rotary

    @property
    def device(self) -> torch.device:
        return self.weights.device

    @property
    def dtype(self) -> torch.dtype:
        return self.weights.dtype

    @property
    def attention(self) -> AttentionConfig:
        """With this rank's share of the heads."""
        whole, shard = self.config.attention, self.weights.shard
        return replace(whole, heads=whole.heads // shard.size, kv_heads=len(key_heads(shard, whole.kv_heads)))
