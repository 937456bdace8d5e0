"""The keys of config.json that several families spell alike."""

from collections.abc import Callable
from typing import Any, Literal

from ..config.fields import Fields, Ids, Positive, Size, SmallSize
from ..config.model_config import (
    AttentionConfig,
    ExpertsConfig,
    GroupedAttentionConfig,
    ModelConfig,
    Quantization,
    QuantMethod,
)
from ..config.rope import Rope
from ..config.validation import Document


class StopIds(Document):
    """The stop tokens, which both config.json and generation_config.json may list."""

    eos_token_id: Ids = []


class CommonKeys(StopIds):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: SmallSize
    num_attention_heads: Size
    max_position_embeddings: Size
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    dtype: Any = None
    torch_dtype: Any = "float32"
    model_type: Any = ""


class _GroupedKeys(CommonKeys):
    num_key_value_heads: Size
    head_dim: SmallSize


class _LayerTypes(Document):
    layer_types: list[Literal["full_attention", "sliding_attention"]]


class _Window(Document):
    sliding_window: Size


class _ExpertCounts(Document):
    num_experts: Size | None = None
    num_local_experts: Size | None = None
    num_experts_per_tok: Size


class _Fp8Keys(Document):
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: Any = None
    scale_fmt: Literal["float", "ue8m0"] = "float"


def read_grouped_attention(config: Fields) -> GroupedAttentionConfig:
    common = config.read(CommonKeys)
    heads = common.num_attention_heads
    config = config.with_defaults(num_key_value_heads=heads, head_dim=common.hidden_size // heads)
    keys = config.read(_GroupedKeys)
    if heads % keys.num_key_value_heads:
        raise config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    return GroupedAttentionConfig(
        heads=heads,
        kv_heads=keys.num_key_value_heads,
        head_dim=keys.head_dim,
        scale=keys.head_dim**-0.5,
        qkv_bias=keys.attention_bias,
        output_bias=keys.attention_bias,
    )


def read_windows(config: Fields, slides: Callable[[int], bool]) -> tuple[int, ...]:
    """Each layer's window. `slides` is the family's rule, for a config without `layer_types`."""
    layers = config.read(CommonKeys).num_hidden_layers
    sliding = [slides(layer) for layer in range(layers)]
    if "layer_types" in config:
        types = config.read(_LayerTypes).layer_types
        # The list may be longer, so that an override of the layer count needs no other.
        if len(types) < layers:
            raise config.refuse("layer_types", f"it must name a type for each of {layers} layers")
        sliding = [kind == "sliding_attention" for kind in types[:layers]]
    if not any(sliding):
        return ()
    window = config.read(_Window).sliding_window
    return tuple(window if is_sliding else 0 for is_sliding in sliding)


def read_expert_counts(config: Fields) -> tuple[int, int]:
    """How many experts a layer has, and how many a token takes."""
    keys = config.read(_ExpertCounts)
    count = keys.num_experts or keys.num_local_experts
    if count is None:
        raise config.refuse("num_local_experts", "it must be an integer of at least 1")
    if keys.num_experts_per_tok > count:
        raise config.refuse("num_experts_per_tok", f"there are only {count} experts")
    return count, keys.num_experts_per_tok


def _read_quantization(config: Fields, method: QuantMethod) -> Quantization | None:
    if "quantization_config" not in config:
        return None
    section = config.section("quantization_config")
    if section.values.get("quant_method") != method:
        raise section.refuse("quant_method", f"supported: {method}")
    if method == "mxfp4":
        return Quantization("mxfp4")
    keys = section.read(_Fp8Keys)
    has_powers = keys.scale_fmt == "ue8m0"
    if keys.weight_block_size not in ([128, 128], *[[32, 32]] * has_powers):
        reason = 'FP8 needs blocks of [128, 128], or [32, 32] with scale_fmt "ue8m0"'
        raise section.refuse("weight_block_size", reason)
    return Quantization("fp8", has_powers, block=int(keys.weight_block_size[0]))


def model_config(
    config: Fields,
    architecture: str,
    attention: AttentionConfig,
    rope: Rope,
    experts: ExpertsConfig | None = None,
    quant_method: QuantMethod = "fp8",
) -> ModelConfig:
    """Read the common keys. `quant_method` is the one quantization that the family has."""
    keys = config.read(CommonKeys)
    return ModelConfig(
        architecture=architecture,
        vocab_size=keys.vocab_size,
        hidden_size=keys.hidden_size,
        layers=keys.num_hidden_layers,
        norm_eps=keys.rms_norm_eps,
        tied_embeddings=keys.tie_word_embeddings,
        quantization=_read_quantization(config, quant_method),
        attention=attention,
        rope=rope,
        mlp_width=keys.intermediate_size,
        mlp_bias=keys.mlp_bias,
        experts=experts,
        max_positions=keys.max_position_embeddings,
        dtype=str(keys.dtype or keys.torch_dtype).removeprefix("torch."),
        model_type=str(keys.model_type),
        eos_token_ids=tuple(keys.eos_token_id),
    )
