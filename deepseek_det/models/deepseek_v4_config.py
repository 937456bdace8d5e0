"""DeepSeek-V4's config.json, as DeepSeek publishes it and as transformers saves it."""

from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

from deepseek_det_kernels.compressed_format import E2M1, SHORT_RUN
from deepseek_det_kernels.formats import HC_COPIES, Routing
from deepseek_det_kernels.weight_formats import MX_DEPTH

from ..config.fields import Count, Fields, Positive, Size, SmallSize
from ..config.model_config import (
    CompressedAttentionConfig,
    DsparkConfig,
    ExpertsConfig,
    HyperConnectionsConfig,
    ModelConfig,
    SharedEntriesConfig,
)
from ..config.rope import Rope, read_rope, rope_section
from ..config.validation import Document, integer, number
from .config_fields import CommonKeys, model_config

WINDOW = "sliding_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"
PUBLISHED_KINDS = {0: WINDOW, 4: SPARSE, 128: HEAVY}
LONGEST_PAGE = 2048

One = Annotated[int, integer(1, 1)]
Theta = Annotated[float, number(1, above=True)]


class _ExpertKeys(Document):
    n_routed_experts: Size
    n_shared_experts: One = 1
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10.0
    expert_dtype: Literal["fp4", "fp8"] = "fp8"  # only checkpoints with FP4 experts have the key
    num_hash_layers: Count = 3
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None


class _Rates(Document):
    compressed_sparse_attention: SmallSize = 4
    heavily_compressed_attention: SmallSize = 128


class _Keys(CommonKeys):
    num_key_value_heads: One = 1
    head_dim: SmallSize
    qk_rope_head_dim: SmallSize
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: SmallSize
    index_n_heads: Size
    index_head_dim: SmallSize
    index_topk: Size
    round_kv_cache: bool = True
    rope_theta: Theta = 1e4
    compress_rope_theta: Theta = 16e4
    hc_mult: Annotated[int, integer(HC_COPIES, HC_COPIES)] = HC_COPIES
    hc_sinkhorn_iters: SmallSize = 20
    hc_eps: Positive = 1e-6
    num_nextn_predict_layers: Count = 0


class _DsparkKeys(Document):
    dspark_block_size: Annotated[int, integer(1, SHORT_RUN - 1)]
    dspark_noise_token_id: Count
    dspark_target_layer_ids: list[Count]
    dspark_markov_rank: Size
    dspark_n_routed_experts: Count = 0  # 0 for as many as the model's other layers have
    dspark_num_experts_per_tok: Count = 0


class LayerPlan(NamedTuple):
    """The fields of `CompressedAttentionConfig` that V4 and V4.1 spell differently."""

    ratios: tuple[int, ...]
    indexed: tuple[bool, ...]
    sharing: SharedEntriesConfig | None = None


class _LayerCount(Document):
    num_hidden_layers: SmallSize


class _Ratios(Document):
    compress_ratios: list[Count]


class _LayerTypes(Document):
    layer_types: list[
        Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    ]


def first_entries(config: Fields, key: str, kinds: list, layers: int) -> list:
    """The list may be longer: it names the MTP layer too, or the count was overridden."""
    if len(kinds) < layers:
        raise config.refuse(key, f"it must have an entry for each of {layers} layers")
    return kinds[:layers]


def _layer_kinds(config: Fields, layers: int) -> list[str]:
    if "layer_types" in config:
        return first_entries(config, "layer_types", config.read(_LayerTypes).layer_types, layers)
    ratios = first_entries(config, "compress_ratios", config.read(_Ratios).compress_ratios, layers)
    if not PUBLISHED_KINDS.keys() >= set(ratios):
        raise config.refuse("compress_ratios", "each must be 0, 4 or 128")
    return [PUBLISHED_KINDS[ratio] for ratio in ratios]


def _read_attention(config: Fields, keys: _Keys, plan: LayerPlan) -> CompressedAttentionConfig:
    index_dim = keys.index_head_dim
    if keys.num_attention_heads % keys.o_groups:
        raise config.refuse("o_groups", f"it must divide the {keys.num_attention_heads} heads")
    if keys.head_dim % 2 or keys.qk_rope_head_dim >= keys.head_dim:
        raise config.refuse("head_dim", "it must be even, and more than qk_rope_head_dim")
    if index_dim % 2 or keys.qk_rope_head_dim > index_dim:
        raise config.refuse("index_head_dim", "it must be even, and at least qk_rope_head_dim")
    if keys.round_kv_cache and (index_dim < E2M1.run or index_dim & (index_dim - 1)):
        reason = (
            f"rounding to FP4 needs a power of two from {E2M1.run}; or set round_kv_cache false"
        )
        raise config.refuse("index_head_dim", reason)
    shape = CompressedAttentionConfig(
        heads=keys.num_attention_heads,
        head_dim=keys.head_dim,
        rope_dim=keys.qk_rope_head_dim,
        q_lora_rank=keys.q_lora_rank,
        output_groups=keys.o_groups,
        output_rank=keys.o_lora_rank,
        window=keys.sliding_window,
        ratios=plan.ratios,
        indexed=plan.indexed,
        sharing=plan.sharing,
        index_heads=keys.index_n_heads,
        index_head_dim=index_dim,
        index_top_k=keys.index_topk,
        rounds_keys=keys.round_kv_cache,
    )
    if shape.page == 1:  # such a cache has no window pages
        raise config.refuse("sliding_window", "without groups of tokens it must be at least 2")
    if shape.page > LONGEST_PAGE:
        reason = f"with the compression rates it needs pages of more than {LONGEST_PAGE} tokens"
        raise config.refuse("sliding_window", reason)
    return shape


def _read_ropes(config: Fields, keys: _Keys) -> Rope:
    """The frequencies of the layers without groups, and then those of the others."""

    def read(section: Fields, theta: float) -> Rope:
        settings = {**section.with_defaults(rope_theta=theta).values, "partial_rotary_factor": 1}
        settings.setdefault("attention_factor", 1.0)  # V4's YaRN scales neither cos nor sin
        values = {
            "rope_parameters": settings,
            "max_position_embeddings": keys.max_position_embeddings,
            "qk_rope_head_dim": keys.qk_rope_head_dim,
        }
        rope = read_rope(Fields(values), keys.qk_rope_head_dim, interleaved=True)
        if rope.magnitude != 1 or rope.long_frequencies:
            raise section.refuse("attention_factor", "V4 has neither that nor longrope")
        return rope

    _, section = rope_section(config)
    plain = section.section("main")
    if "compress" in section:
        section = section.section("compress")
    else:
        section = Fields({**section.values, "rope_theta": None}, section.prefix)
    scaled = read(section, keys.compress_rope_theta)
    frequencies = read(plain, keys.rope_theta).frequencies + scaled.frequencies
    return replace(scaled, frequencies=frequencies)


def _read_experts(config: Fields, layers: int, hidden: int) -> ExpertsConfig:
    keys = config.read(_ExpertKeys)
    if keys.num_experts_per_tok > keys.n_routed_experts:
        raise config.refuse(
            "num_experts_per_tok", f"there are only {keys.n_routed_experts} experts"
        )
    if not keys.norm_topk_prob:
        raise config.refuse("norm_topk_prob", "V4 always normalizes its experts' weights")
    listed = tuple(range(min(keys.num_hash_layers, layers)))
    if keys.mlp_layer_types is not None:
        kinds = first_entries(config, "mlp_layer_types", keys.mlp_layer_types, layers)
        listed = tuple(layer for layer, kind in enumerate(kinds) if kind == "hash_moe")
    fp4 = "quantization_config" in config and keys.expert_dtype == "fp4"
    for name, size in (
        ("hidden_size", hidden),
        ("moe_intermediate_size", keys.moe_intermediate_size),
    ):
        if fp4 and size % MX_DEPTH:
            raise config.refuse(name, f"FP4 experts need a multiple of {MX_DEPTH}")
    routing = Routing(
        top_k=keys.num_experts_per_tok,
        scoring=keys.scoring_func,
        normalize=True,
        scale=keys.routed_scaling_factor,
    )
    return ExpertsConfig(
        count=keys.n_routed_experts,
        width=keys.moe_intermediate_size,
        routing=routing,
        layers=tuple(range(layers)),
        choice_bias=True,
        gate_limit=keys.swiglu_limit,
        hash_layers=listed,
        fp4=fp4,
    )


def _read_dspark(config: Fields, model: ModelConfig, taps_outputs: bool) -> DsparkConfig | None:
    """V4's DSpark reads the outputs of its target layers, and V4.1's their inputs."""
    targets = config.values.get("dspark_target_layer_ids")
    if not (targets and config.values.get("dspark_block_size") and model.experts):
        return None
    keys = config.read(_DsparkKeys)
    if max(keys.dspark_target_layer_ids) >= model.layers:  # the layer count was overridden
        return None
    if keys.dspark_target_layer_ids != sorted(set(keys.dspark_target_layer_ids)):
        raise config.refuse("dspark_target_layer_ids", "they must rise")
    if keys.dspark_noise_token_id >= model.vocab_size:
        raise config.refuse("dspark_noise_token_id", f"there are only {model.vocab_size} tokens")
    dspark = DsparkConfig(
        layers=len(targets),
        block_size=keys.dspark_block_size,
        noise_token_id=keys.dspark_noise_token_id,
        taps=tuple(layer + taps_outputs for layer in keys.dspark_target_layer_ids),
        markov_rank=keys.dspark_markov_rank,
        experts=keys.dspark_n_routed_experts or model.experts.count,
        experts_per_token=keys.dspark_num_experts_per_tok or model.experts.routing.top_k,
    )
    if dspark.experts_per_token > dspark.experts:
        raise config.refuse("dspark_num_experts_per_tok", f"there are {dspark.experts} experts")
    return dspark


def read_model(config: Fields, architecture: str, plan: LayerPlan) -> ModelConfig:
    """Read the keys that V4 and V4.1 have in common."""
    is_v41 = plan.sharing is not None
    width = config.read(_ExpertKeys).moe_intermediate_size
    config = Fields({**config.values, "intermediate_size": width})
    keys = config.read(_Keys)
    for name in ("attention_bias", "mlp_bias", "tie_word_embeddings"):
        if getattr(keys, name):
            raise config.refuse(name, "DeepSeek-V4 has neither biases nor tied embeddings")
    experts = _read_experts(config, keys.num_hidden_layers, keys.hidden_size)
    attention = _read_attention(config, keys, plan)
    model = model_config(config, architecture, attention, _read_ropes(config, keys), experts)
    mhc = HyperConnectionsConfig(
        iterations=keys.hc_sinkhorn_iters, eps=keys.hc_eps, hands_on=is_v41
    )
    has_dspark = bool(config.values.get("dspark_block_size"))  # it takes the MTP layer's place
    return replace(
        model,
        hyper_connections=mhc,
        has_mtp=keys.num_nextn_predict_layers > 0 and not (has_dspark or is_v41),
        dspark=_read_dspark(config, model, taps_outputs=not is_v41),
    )


def read(config: Fields, architecture: str) -> ModelConfig:
    for key in ("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids"):
        if key in config:
            raise config.refuse(key, "it is V4.1's, whose architecture is DeepseekV41ForCausalLM")
    layers = config.read(_LayerCount).num_hidden_layers
    kinds = _layer_kinds(config, layers)
    ratios = {WINDOW: 0, **dict(config.section("compress_rates").read(_Rates))}
    indexed = tuple(kind == SPARSE for kind in kinds)
    plan = LayerPlan(tuple(ratios[kind] for kind in kinds), indexed)
    return read_model(config, architecture, plan)
