"""Llama."""

from ..layers.decoder import Decoder
from . import blocks
from .config import ModelConfig, model_config, read_grouped_attention
from .fields import Fields
from .rope import read_rope
from .weights import WeightTable


def read(config: Fields, architecture: str) -> ModelConfig:
    attention = read_grouped_attention(config)
    return model_config(config, architecture, attention, read_rope(config, attention.key_dim, interleaved=False))


def build(config: ModelConfig, table: WeightTable) -> Decoder:
    return blocks.decoder(config, table, blocks.grouped_attention, blocks.mlp)
