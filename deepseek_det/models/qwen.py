"""Qwen2, Qwen3 and Qwen3-MoE: Llama with biased or normalized queries and keys."""

from dataclasses import replace

from deepseek_det_kernels.formats import Routing

from ..config.fields import Count, Fields, Ids, Size
from ..config.model_config import ExpertsConfig, ModelConfig
from ..config.rope import read_rope
from ..config.validation import Document
from ..layers.decoder import Decoder
from ..weights.table import WeightTable
from . import blocks
from .config_fields import (
    CommonKeys,
    model_config,
    read_expert_counts,
    read_grouped_attention,
    read_windows,
)


class _WindowKeys(Document):
    use_sliding_window: bool = False


class _FirstWindow(Document):
    max_window_layers: Count = 28


class _SparseLayers(CommonKeys):
    decoder_sparse_step: Size = 1
    mlp_only_layers: Ids = []


class _ExpertKeys(Document):
    moe_intermediate_size: Size
    norm_topk_prob: bool = False


def _read_experts(config: Fields) -> ExpertsConfig | None:
    sparse = config.read(_SparseLayers)
    period = sparse.decoder_sparse_step
    candidates = range(period - 1, sparse.num_hidden_layers, period)
    layers = tuple(layer for layer in candidates if layer not in sparse.mlp_only_layers)
    if not layers:
        return None
    count, top_k = read_expert_counts(config)
    keys = config.read(_ExpertKeys)
    routing = Routing(top_k, normalize=keys.norm_topk_prob)
    width = keys.moe_intermediate_size
    return ExpertsConfig(count=count, width=width, routing=routing, layers=layers)


def _read_windows(config: Fields, has_experts: bool) -> tuple[int, ...]:
    slides = config.read(_WindowKeys).use_sliding_window and "sliding_window" in config
    first = 0 if has_experts else config.read(_FirstWindow).max_window_layers
    windows = read_windows(config, lambda layer: slides and layer >= first)
    if windows and not slides:
        raise config.refuse("use_sliding_window", "layer_types has sliding layers")
    return windows


def read(config: Fields, architecture: str) -> ModelConfig:
    if "dual_chunk_attention_config" in config:
        raise config.refuse("dual_chunk_attention_config", "dual chunk attention is not supported")
    has_experts = architecture == "Qwen3MoeForCausalLM"
    if architecture == "Qwen3ForCausalLM":
        config = config.with_defaults(head_dim=128)
    attention = replace(read_grouped_attention(config), windows=_read_windows(config, has_experts))
    if architecture == "Qwen2ForCausalLM":
        attention = replace(attention, qkv_bias=True, output_bias=False)
    else:
        attention = replace(attention, qk_norm=True)
    rope = read_rope(config, attention.head_dim, interleaved=False)
    experts = _read_experts(config) if has_experts else None
    return model_config(config, architecture, attention, rope, experts)


def build(config: ModelConfig, table: WeightTable) -> Decoder:
    return blocks.decoder(config, table, blocks.grouped_attention, blocks.mlp)
