"""DeepSeek-V4.1's config.json. It has V4's keys under `text_config`, and some of its own."""

from dataclasses import replace
from typing import Annotated

from deepseek_det_kernels.weight_formats import MX_RUN

from ..config.fields import Count, Fields, Size, SmallSize
from ..config.model_config import EngramConfig, ModelConfig, SharedEntriesConfig
from ..config.validation import Document, integer
from . import deepseek_v4_config
from .deepseek_v4_config import LayerPlan, first_entries
from .engram import head_primes

CANDIDATE_BLOCK_SIZES = (1, 2, 4, 8, 16, 32, 64)


class _SharingKeys(Document):
    num_hidden_layers: SmallSize
    compress_ratios: list[Count]
    kv_source_layer_ids: list[Count]
    index_source_layer_ids: list[Count]
    index_topk: Size
    candidate_source_layer_id: Annotated[int, integer(-1)] = -1
    candidate_topk_blocks: SmallSize = 2048
    candidate_block_size: SmallSize = 8


class _EngramKeys(Document):
    engram_layer_ids: list[Count]
    engram_num_embeddings: list[Annotated[int, integer(1, 2**40)]]
    engram_max_ngram_size: Annotated[int, integer(2, 16)]
    engram_n_heads: Annotated[int, integer(1, 64)]
    engram_head_dim: SmallSize
    engram_vocab_size: Size
    engram_compressed_vocab_size: Size
    engram_pad_token_id: Count


def _read_layers(config: Fields) -> LayerPlan:
    keys = config.read(_SharingKeys)
    layers = keys.num_hidden_layers
    ratios = first_entries(config, "compress_ratios", keys.compress_ratios, layers)
    makers = [layer for layer in range(layers) if layer in keys.kv_source_layer_ids]
    indexed = [layer in keys.index_source_layer_ids for layer in range(layers)]
    if not all(indexed[layer] for layer in makers):
        raise config.refuse("index_source_layer_ids", "it must list all of kv_source_layer_ids")
    shared_ratio = 0
    for layer, ratio in enumerate(ratios):
        shared_ratio = ratio if layer in makers else shared_ratio
        if ratio not in (0, shared_ratio) or (indexed[layer] and not ratio):
            reason = f"layer {layer} needs the ratio of the last layer of kv_source_layer_ids"
            raise config.refuse("compress_ratios", f"{reason} before it, and that may not be 0")
    picker = keys.candidate_source_layer_id
    has_candidates = 0 <= picker < layers
    size = keys.candidate_block_size
    if has_candidates and not (indexed[picker] and picker >= max(makers)):
        reason = "it must have an indexer, and no later layer may be in kv_source_layer_ids"
        raise config.refuse("candidate_source_layer_id", reason)
    if has_candidates and size not in CANDIDATE_BLOCK_SIZES:
        raise config.refuse("candidate_block_size", "it must be a power of two, at most 64")
    if has_candidates and (keys.candidate_topk_blocks - 1) * size < keys.index_topk:
        raise config.refuse("candidate_topk_blocks", "the blocks must hold index_topk entries")
    sharing = SharedEntriesConfig(
        makers=tuple(makers),
        candidate_layer=picker if has_candidates else None,
        candidate_blocks=keys.candidate_topk_blocks,
        candidate_block_size=size,
    )
    return LayerPlan(tuple(ratios), tuple(indexed), sharing)


def _read_engram(config: Fields, model: ModelConfig) -> EngramConfig | None:
    if not config.values.get("engram_layer_ids"):
        return None
    keys = config.read(_EngramKeys)
    layers = keys.engram_layer_ids
    if len(keys.engram_num_embeddings) != len(set(layers)) or len(set(layers)) != len(layers):
        raise config.refuse("engram_num_embeddings", "it must have an entry for each Engram layer")
    if keys.engram_head_dim % MX_RUN:
        raise config.refuse("engram_head_dim", f"it must be a multiple of {MX_RUN}")
    if keys.engram_pad_token_id >= model.vocab_size:
        raise config.refuse("engram_pad_token_id", f"there are only {model.vocab_size} tokens")
    engram = EngramConfig(
        layers=tuple(layers),
        rows=tuple(keys.engram_num_embeddings),
        longest=keys.engram_max_ngram_size,
        heads=keys.engram_n_heads,
        head_dim=keys.engram_head_dim,
        head_rows=keys.engram_vocab_size,
        token_classes=keys.engram_compressed_vocab_size,
        pad_token_id=keys.engram_pad_token_id,
    )
    for layer, rows in zip(engram.layers, engram.rows, strict=True):
        if layer < model.layers and rows < (needed := sum(head_primes(engram, layer))):
            raise config.refuse(
                "engram_num_embeddings", f"layer {layer}'s heads need {needed} rows"
            )
    return engram


def read(config: Fields, architecture: str) -> ModelConfig:
    """A key at the top level wins over `text_config`'s, so that an override needs no nesting."""
    defaults = {"expert_dtype": config.section("quantization_config").values.get("expert_dtype")}
    own = {key: value for key, value in config.values.items() if value is not None}
    config = Fields({**defaults, **config.section("text_config").values, **own})
    config = Fields({**config.values, "num_hash_layers": 0, "mlp_layer_types": None})
    model = deepseek_v4_config.read_model(config, architecture, _read_layers(config))
    return replace(model, engram=_read_engram(config, model))
