"""A model's description, the same whichever form its config.json has."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from deepseek_det_kernels.formats import Routing

from .fields import Fields
from .rope import Rope

QuantMethod = Literal["fp8", "mxfp4"]


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    key_dim: int  # of a cached key; for latent attention, the rotary part
    value_dim: int  # of a cached value; for latent attention, the latent
    scale: float
    # Latent attention only: the expanded head, and the rank of the query (0 without q-LoRA).
    nope_dim: int = 0
    expanded_value_dim: int = 0
    q_rank: int = 0
    # Grouped attention only.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    windows: tuple[int, ...] = ()  # per layer, 0 for none; empty if no layer has one

    @property
    def is_latent(self) -> bool:
        return self.nope_dim > 0


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    width: int
    routing: Routing
    layers: tuple[int, ...]
    choice_bias: bool = False
    gate_limit: float = 0.0  # gpt-oss only


@dataclass(frozen=True)
class Quantization:
    method: QuantMethod
    power_of_two_scales: bool = False


@dataclass(frozen=True)
class ModelConfig:
    """Fields with compare=False do not move the bits, and stay out of the fingerprint."""

    architecture: str
    vocab_size: int
    hidden_size: int
    layers: int
    norm_eps: float
    tied_embeddings: bool
    quantization: Quantization | None
    attention: AttentionConfig
    rope: Rope
    mlp_width: int
    mlp_bias: bool
    experts: ExpertsConfig | None
    max_positions: int = field(compare=False)
    dtype: str = field(compare=False)
    model_type: str = field(compare=False)
    eos_token_ids: tuple[int, ...] = field(compare=False)

    @property
    def is_fp8(self) -> bool:
        return self.quantization is not None and self.quantization.method == "fp8"


def read_grouped_attention(config: Fields) -> AttentionConfig:
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    dim = config.integer("head_dim", config.integer("hidden_size") // heads)
    bias = config.flag("attention_bias")
    return AttentionConfig(heads, kv_heads, dim, dim, dim**-0.5, qkv_bias=bias, output_bias=bias)


def read_windows(config: Fields, slides: Callable[[int], bool]) -> tuple[int, ...]:
    """Each layer's window. `slides` is the family's rule, for a config without `layer_types`."""
    layers, kinds = config.integer("num_hidden_layers"), ("full_attention", "sliding_attention")
    types = config.get("layer_types", [kinds[slides(layer)] for layer in range(layers)])
    # The list may be longer, so that an override of the layer count needs no other.
    if not isinstance(types, list) or len(types) < layers or any(kind not in kinds for kind in types):
        raise config.refuse("layer_types", f"it must give {' or '.join(kinds)} for each of the {layers} layers")
    windows = tuple(config.integer("sliding_window") if kind == kinds[1] else 0 for kind in types[:layers])
    return windows if any(windows) else ()


def read_expert_counts(config: Fields) -> tuple[int, int]:
    """How many experts a layer has, and how many a token takes."""
    count = config.integer("num_experts" if "num_experts" in config else "num_local_experts")
    top_k = config.integer("num_experts_per_tok")
    if top_k > count:
        raise config.refuse("num_experts_per_tok", f"there are only {count} experts")
    return count, top_k


def read_quantization(config: Fields, method: QuantMethod) -> Quantization | None:
    if "quantization_config" not in config:
        return None
    section = config.section("quantization_config")
    if section.choice("quant_method", (method,)) == "mxfp4":
        return Quantization("mxfp4")
    section.choice("fmt", ("e4m3",), "e4m3")
    section.choice("activation_scheme", ("dynamic",), "dynamic")
    if section.get("weight_block_size") != [128, 128]:
        raise section.refuse("weight_block_size", "only FP8 in blocks of [128, 128] is supported")
    return Quantization("fp8", section.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0")


def model_config(
    config: Fields, architecture: str, attention: AttentionConfig, rope: Rope, experts: ExpertsConfig | None = None,
    quant_method: QuantMethod = "fp8",
) -> ModelConfig:  # fmt: skip
    """Add the keys that every family spells alike. `quant_method` is the one quantization that the family has."""
    config.choice("hidden_act", ("silu",), "silu")
    return ModelConfig(
        architecture=architecture,
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        layers=config.integer("num_hidden_layers"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings"),
        quantization=read_quantization(config, quant_method),
        attention=attention,
        rope=rope,
        mlp_width=config.integer("intermediate_size"),
        mlp_bias=config.flag("mlp_bias"),
        experts=experts,
        max_positions=config.integer("max_position_embeddings"),
        dtype=str(config.get("dtype") or config.get("torch_dtype", "float32")).removeprefix("torch."),
        model_type=str(config.get("model_type", "")),
        eos_token_ids=config.integers("eos_token_id"),
    )
