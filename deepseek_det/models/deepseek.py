"""DeepSeek V2, V3 and V3.2, and the GLM models that have their layers."""

from dataclasses import replace
from typing import Any, Literal, cast

import torch

from deepseek_det_kernels.formats import Routing

from ..config.fields import Count, Fields, NonNegative, Positive, Size, SmallSize
from ..config.model_config import (
    DEEPSEEK_LATENT_NORM_EPS,
    ExpertsConfig,
    IndexerConfig,
    LatentAttentionConfig,
    ModelConfig,
)
from ..config.rope import Scaling, read_rope, rope_section, yarn_magnitude
from ..config.validation import Document
from ..layers.attention import LatentAttention
from ..layers.decoder import Decoder
from ..layers.indexer import Indexer
from ..layers.mtp import MtpInput
from ..weights.formats import Piece
from ..weights.table import WeightTable
from . import blocks
from .config_fields import CommonKeys, model_config

V3_DEFAULTS = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True}
V2 = "DeepseekV2ForCausalLM"
V32 = "DeepseekV32ForCausalLM"
# Whether the indexer's RoPE pairs are neighbours. In V3.2 they are not, unlike its attention's.
SPARSE = {V32: False, "GlmMoeDsaForCausalLM": True}


class _Keys(CommonKeys):
    q_lora_rank: Count = 0
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: SmallSize
    v_head_dim: Size
    first_k_dense_replace: Count = 0
    moe_layer_freq: Size = 1
    num_nextn_predict_layers: Count = 0


class _V3Keys(Document):
    rope_interleave: bool = True


class _LayerKinds(Document):
    """The list of dense and expert layers that transformers saves, which overrides other keys."""

    mlp_layer_types: list[Literal["dense", "sparse"]]


class _IndexerKeys(Document):
    q_lora_rank: Size
    index_n_heads: Size
    index_head_dim: SmallSize
    index_topk: Size
    round_kv_cache: bool


class _SharingKeys(Document):
    """GLM's three ways to list the layers that reuse another's choice of keys. The first wins."""

    num_hidden_layers: SmallSize
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: Any = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: Size = 2


class _ScoreScaling(Document):
    mscale_all_dim: NonNegative = 0.0


class _ExpertKeys(Document):
    n_routed_experts: Size
    n_shared_experts: Count = 0
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool = False
    routed_scaling_factor: Positive = 1.0


class _GroupKeys(Document):
    n_group: Size = 1
    topk_group: Size = 1


def _reusing_layers(config: Fields) -> tuple[int, ...]:
    keys = config.read(_SharingKeys)
    layers = range(keys.num_hidden_layers)
    key = "indexer_types" if keys.indexer_types else "index_topk_pattern"
    kinds = keys.indexer_types or keys.index_topk_pattern
    if kinds is None:
        steps = [max(layer + 1 - keys.index_skip_topk_offset, 0) for layer in layers]
        return tuple(layer for layer in layers if steps[layer] % max(keys.index_topk_freq, 1))
    is_listed = isinstance(kinds, str | list) and len(kinds) >= len(layers)
    if not is_listed or any(kind not in ("F", "S", "full", "shared") for kind in kinds):
        raise config.refuse(key, f"it must say F (full) or S (shared) for {len(layers)} layers")
    reusing = tuple(layer for layer in layers if kinds[layer] in ("S", "shared"))
    if 0 in reusing:
        raise config.refuse(key, "the first layer has no earlier choice of keys to share")
    return reusing


def _read_indexer(config: Fields, architecture: str, rope_dim: int) -> IndexerConfig | None:
    if architecture not in SPARSE:
        if "index_topk" in config:
            raise config.refuse("index_topk", f"{architecture} has no sparse attention")
        return None
    # DeepSeek's code rounds the indexer with its checkpoint's ue8m0 scales. transformers does not.
    scale_format = config.section("quantization_config").values.get("scale_fmt")
    is_published = architecture == V32 and scale_format == "ue8m0"
    keys = config.with_defaults(round_kv_cache=is_published).read(_IndexerKeys)
    if keys.round_kv_cache and keys.index_head_dim.bit_count() != 1:
        raise config.refuse(
            "index_head_dim", "rounding to FP8 needs a power of two; or set round_kv_cache false"
        )
    if keys.index_head_dim <= rope_dim:
        raise config.refuse("index_head_dim", "it must be more than qk_rope_head_dim")
    return IndexerConfig(
        heads=keys.index_n_heads,
        head_dim=keys.index_head_dim,
        top_k=keys.index_topk,
        interleaved=SPARSE[architecture],
        rounds=keys.round_kv_cache,
        reusing_layers=_reusing_layers(config),
    )


def _expert_layers(config: Fields, keys: _Keys, architecture: str) -> tuple[int, ...]:
    count = keys.num_hidden_layers
    if "mlp_layer_types" in config and architecture not in (V2, "DeepseekV3ForCausalLM"):
        kinds = config.read(_LayerKinds).mlp_layer_types
        if len(kinds) < count:
            raise config.refuse(
                "mlp_layer_types", f"it must name a type for each of {count} layers"
            )
        return tuple(layer for layer in range(count) if kinds[layer] == "sparse")
    later_layers = range(keys.first_k_dense_replace, count)
    return tuple(layer for layer in later_layers if layer % keys.moe_layer_freq == 0)


def _read_attention(config: Fields, keys: _Keys, architecture: str) -> LatentAttentionConfig:
    for name in ("attention_bias", "mlp_bias"):
        if getattr(keys, name):
            raise config.refuse(name, "DeepSeek models with biases are not supported")
    scale = (keys.qk_nope_head_dim + keys.qk_rope_head_dim) ** -0.5
    kind, rope = rope_section(config)
    if kind != "default" and (weight := rope.read(_ScoreScaling).mscale_all_dim):
        scale *= yarn_magnitude(rope.read(Scaling).factor, weight) ** 2
    # GLM was trained with rms_norm_eps in its latent norms too, although transformers uses 1e-6.
    is_glm = architecture.startswith("Glm")
    return LatentAttentionConfig(
        heads=keys.num_attention_heads,
        q_lora_rank=keys.q_lora_rank,
        kv_lora_rank=keys.kv_lora_rank,
        qk_nope_head_dim=keys.qk_nope_head_dim,
        qk_rope_head_dim=keys.qk_rope_head_dim,
        v_head_dim=keys.v_head_dim,
        scale=scale,
        latent_norm_eps=keys.rms_norm_eps if is_glm else DEEPSEEK_LATENT_NORM_EPS,
        indexer=_read_indexer(config, architecture, keys.qk_rope_head_dim),
    )


def _read_experts(config: Fields, layers: tuple[int, ...], is_v3: bool) -> ExpertsConfig:
    keys = config.with_defaults(**V3_DEFAULTS if is_v3 else {}).read(_ExpertKeys)
    grouping = _GroupKeys() if keys.topk_method == "greedy" else config.read(_GroupKeys)
    count = keys.n_routed_experts
    top_k = keys.num_experts_per_tok
    groups = grouping.n_group
    kept = grouping.topk_group
    has_choice_bias = keys.topk_method == "noaux_tc"
    group_scored_by: Literal[1, 2] = 2 if has_choice_bias else 1
    if count % groups or count // groups < group_scored_by:
        raise config.refuse("n_group", f"the {count} experts do not make that many equal groups")
    if kept > groups or top_k > kept * count // groups:
        reason = f"{kept} of {groups} groups of the {count} experts cannot give that"
        raise config.refuse("num_experts_per_tok", reason)
    normalize = keys.norm_topk_prob and top_k > 1
    routing = Routing(
        top_k=top_k,
        scoring=keys.scoring_func,
        groups=groups,
        kept_groups=kept,
        group_scored_by=group_scored_by,
        normalize=normalize,
        scale=1.0 if normalize and not is_v3 else keys.routed_scaling_factor,
        shared=keys.n_shared_experts,
    )
    return ExpertsConfig(
        count=count,
        width=keys.moe_intermediate_size,
        routing=routing,
        layers=layers,
        choice_bias=has_choice_bias,
    )


def read(config: Fields, architecture: str) -> ModelConfig:
    is_v3 = architecture != V2
    keys = config.read(_Keys)
    attention = _read_attention(config, keys, architecture)
    interleaved = not is_v3 or config.read(_V3Keys).rope_interleave
    rope = read_rope(config, keys.qk_rope_head_dim, interleaved)
    layers = _expert_layers(config, keys, architecture)
    experts = None
    if layers and "n_routed_experts" in config:
        experts = _read_experts(config, layers, is_v3)
    described = model_config(config, architecture, attention, rope, experts)
    return replace(described, has_mtp=keys.num_nextn_predict_layers > 0)


def _indexer(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> Indexer | None:
    shape = cast(LatentAttentionConfig, config.attention)
    if shape.indexer is None or layer in shape.indexer.reusing_layers:
        return None
    heads = shape.indexer.heads
    dim = shape.indexer.head_dim
    hidden = config.hidden_size
    return Indexer(
        q_up=table.matrix(Piece(f"{prefix}.wq_b.weight", (heads * dim, shape.q_lora_rank))),
        key=table.matrix(Piece(f"{prefix}.wk.weight", (dim, hidden))),
        key_norm=table.vector(f"{prefix}.k_norm.weight", dim, torch.float32),
        key_norm_bias=table.vector(f"{prefix}.k_norm.bias", dim, torch.float32),
        head_weights=table.tensor(Piece(f"{prefix}.weights_proj.weight", (heads, hidden))),
        rope_dim=shape.qk_rope_head_dim,
        interleaved=shape.indexer.interleaved,
        rounds=shape.indexer.rounds,
    )


def _latent_attention(
    config: ModelConfig, table: WeightTable, prefix: str, layer: int
) -> LatentAttention:
    shape = cast(LatentAttentionConfig, config.attention)
    hidden = config.hidden_size
    own_heads = len(table.shard.of(shape.heads, "attention heads"))

    def per_head(name: str, dim: int, depth: int) -> Piece:
        return blocks.projection(table, f"{prefix}.{name}", shape.heads * dim, depth)

    q_norm = None
    q_up = None
    if shape.q_lora_rank:
        q_down = Piece(f"{prefix}.q_a_proj.weight", (shape.q_lora_rank, hidden))
        q_norm = table.vector(f"{prefix}.q_a_layernorm.weight", shape.q_lora_rank)
        q_up = table.matrix(per_head("q_b_proj", shape.qk_head_dim, shape.q_lora_rank))
    else:
        q_down = per_head("q_proj", shape.qk_head_dim, hidden)
    kv_down = Piece(f"{prefix}.kv_a_proj_with_mqa.weight", (shape.query_dim, hidden))
    kv_up = per_head("kv_b_proj", shape.qk_nope_head_dim + shape.v_head_dim, shape.kv_lora_rank)
    output = blocks.projection(table, f"{prefix}.o_proj", hidden, shape.heads * shape.v_head_dim)
    return LatentAttention(
        down=table.matrix(q_down, kv_down),
        q_norm=q_norm,
        q_up=q_up,
        kv_norm=table.vector(f"{prefix}.kv_a_layernorm.weight", shape.kv_lora_rank),
        kv_up=table.tensor(kv_up).unflatten(0, (own_heads, -1)),
        output=table.matrix(output),
        qk_nope_head_dim=shape.qk_nope_head_dim,
        qk_rope_head_dim=shape.qk_rope_head_dim,
        scale=shape.scale,
        norm_eps=shape.latent_norm_eps,
        indexer=_indexer(config, table, f"{prefix}.indexer", layer),
        is_sparse=shape.indexer is not None,
    )


def build(config: ModelConfig, table: WeightTable) -> Decoder:
    return blocks.decoder(config, table, _latent_attention, blocks.mlp)


def build_mtp(config: ModelConfig, table: WeightTable, served: Decoder) -> Decoder:
    """The layer after the last. Its embedding and head are copies in the files, and stay there."""
    index = config.layers
    prefix = f"model.layers.{index}"
    hidden = config.hidden_size
    if config.experts:
        config = replace(config, experts=replace(config.experts, layers=(index,)))
    mtp_input = MtpInput(
        embedding_norm=table.vector(f"{prefix}.enorm.weight", hidden),
        hidden_norm=table.vector(f"{prefix}.hnorm.weight", hidden),
        projection=table.matrix(blocks.projection(table, f"{prefix}.eh_proj", hidden, 2 * hidden)),
        norm_eps=config.norm_eps,
    )
    layer = blocks.decoder_layer(config, table, _latent_attention, blocks.mlp, index)
    norm = blocks.pre_norm(config, table, f"{prefix}.shared_head.norm")
    return replace(served, mtp_input=mtp_input, layers=(layer,), head_input=norm)
