"""Llama."""

from ..layers.decoder import Decoder
from . import blocks
from .config import AttentionConfig, ModelConfig, model_config
from .fields import Fields
from .rope import read_rope
from .weights import WeightTable


def read_grouped_attention(config: Fields) -> AttentionConfig:
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    dim, bias = config.integer("head_dim", config.integer("hidden_size") // heads), config.flag("attention_bias")
    return AttentionConfig(heads, kv_heads, dim, dim, dim**-0.5, qkv_bias=bias, output_bias=bias)


def read(config: Fields, architecture: str) -> ModelConfig:
    attention = read_grouped_attention(config)
    return model_config(config, architecture, attention, read_rope(config, attention.key_dim, interleaved=False))


def build(config: ModelConfig, table: WeightTable) -> Decoder:
    return blocks.decoder(config, table, blocks.grouped_attention, blocks.mlp)
