"""Qwen2, Qwen3 and Qwen3-MoE: Llama with biased or normalized queries and keys."""

from dataclasses import replace

from deepseek_det_kernels.formats import Routing

from ..layers.decoder import Decoder
from . import blocks
from .config import ExpertsConfig, ModelConfig, model_config, read_expert_counts, read_grouped_attention, read_windows
from .fields import Fields
from .rope import read_rope
from .weights import WeightTable


def _read_experts(config: Fields) -> ExpertsConfig | None:
    period, dense = config.integer("decoder_sparse_step", 1), config.integers("mlp_only_layers")
    layers = tuple(
        layer for layer in range(period - 1, config.integer("num_hidden_layers"), period) if layer not in dense
    )
    if not layers:
        return None
    count, top_k = read_expert_counts(config)
    routing = Routing(top_k, normalize=config.flag("norm_topk_prob"))
    return ExpertsConfig(count, config.integer("moe_intermediate_size"), routing, layers)


def read(config: Fields, architecture: str) -> ModelConfig:
    if "dual_chunk_attention_config" in config:
        raise config.refuse("dual_chunk_attention_config", "dual chunk attention is not supported")
    has_experts = architecture == "Qwen3MoeForCausalLM"
    if architecture == "Qwen3ForCausalLM":
        config = config.with_defaults(head_dim=128)
    attention = read_grouped_attention(config)
    if architecture == "Qwen2ForCausalLM":
        attention = replace(attention, qkv_bias=True, output_bias=False)
    else:
        attention = replace(attention, qk_norm=True)
    slides = config.flag("use_sliding_window") and "sliding_window" in config
    first = 0 if has_experts else config.integer("max_window_layers", 28, least=0)
    attention = replace(attention, windows=read_windows(config, lambda layer: slides and layer >= first))
    if attention.windows and not slides:
        raise config.refuse("use_sliding_window", "layer_types has sliding layers")
    rope = read_rope(config, attention.key_dim, interleaved=False)
    return model_config(config, architecture, attention, rope, _read_experts(config) if has_experts else None)


def build(config: ModelConfig, table: WeightTable) -> Decoder:
    return blocks.decoder(config, table, blocks.grouped_attention, blocks.mlp)
