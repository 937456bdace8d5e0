"""Llama."""

from ..config.fields import Fields
from ..config.model_config import ModelConfig
from ..config.rope import read_rope
from ..layers.decoder import Decoder
from ..weights.table import WeightTable
from . import blocks
from .config_fields import model_config, read_grouped_attention


def read(config: Fields, architecture: str) -> ModelConfig:
    attention = read_grouped_attention(config)
    rope = read_rope(config, attention.head_dim, interleaved=False)
    return model_config(config, architecture, attention, rope)


def build(config: ModelConfig, table: WeightTable) -> Decoder:
    return blocks.decoder(config, table, blocks.grouped_attention, blocks.mlp)
