"""A model's description, the same whichever form its config.json has."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from deepseek_det_kernels.formats import Routing

from .rope import Rope

QuantMethod = Literal["fp8", "mxfp4"]


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """With one, a token attends to its `top_k` best keys alone."""

    heads: int
    head_dim: int
    top_k: int
    interleaved: bool  # of its RoPE pairs


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig:
    """MLA. The cache holds a latent, which is both key and value, and a rotary key."""

    heads: int
    q_lora_rank: int = 0  # 0 without q-LoRA
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    scale: float
    indexer: IndexerConfig | None = None

    is_latent: ClassVar = True
    kv_heads: ClassVar = 1
    sinks: ClassVar = False
    windows: ClassVar[tuple[int, ...]] = ()

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def query_dim(self) -> int:
        """Of a head's query as it meets the cache."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def output_dim(self) -> int:
        """Of a head's result as it leaves the cache."""
        return self.kv_lora_rank


@dataclass(frozen=True, kw_only=True)
class GroupedAttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    windows: tuple[int, ...] = ()  # per layer, 0 for none; empty if no layer has one

    is_latent: ClassVar = False
    indexer: ClassVar = None

    @property
    def query_dim(self) -> int:
        return self.head_dim

    @property
    def output_dim(self) -> int:
        return self.head_dim


AttentionConfig = LatentAttentionConfig | GroupedAttentionConfig


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Fields with compare=False do not move the bits. `fingerprint.py` describes all others."""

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
    has_prediction_layer: bool = field(default=False, compare=False)

    @property
    def is_fp8(self) -> bool:
        return self.quantization is not None and self.quantization.method == "fp8"
