"""A model's description, the same whichever form its config.json has."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from deepseek_det_kernels.formats import Routing

from .rope import Rope

QuantMethod = Literal["fp8", "mxfp4"]
DEEPSEEK_LATENT_NORM_EPS = 1e-6  # DeepSeek's two latent norms ignore rms_norm_eps


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """With one, a token attends to its `top_k` best keys alone."""

    heads: int
    head_dim: int
    top_k: int
    interleaved: bool  # of its RoPE pairs
    rounds: bool  # its queries and keys to FP8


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
    latent_norm_eps: float = DEEPSEEK_LATENT_NORM_EPS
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


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionConfig:
    """DeepSeek-V4's. One vector is key and value: of a token in the window, or of a group."""

    heads: int
    head_dim: int
    rope_dim: int
    q_lora_rank: int
    output_groups: int
    output_rank: int
    window: int
    ratios: tuple[int, ...]  # per layer, the tokens in a group; 0 for the window alone
    indexed: tuple[bool, ...]  # per layer: whether groups overlap, and an indexer picks among them
    index_heads: int
    index_head_dim: int
    index_top_k: int
    rounds_keys: bool  # to FP8, and the indexer's to FP4

    is_latent: ClassVar = False
    indexer: ClassVar = None
    kv_heads: ClassVar = 1
    sinks: ClassVar = True
    windows: ClassVar[tuple[int, ...]] = ()

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def query_dim(self) -> int:
        return self.head_dim

    @property
    def output_dim(self) -> int:
        return self.head_dim

    @property
    def page(self) -> int:
        """The fewest tokens that hold a window, and whole groups of every layer."""
        groups = math.lcm(*filter(None, self.ratios))
        return -(-self.window // groups) * groups


AttentionConfig = LatentAttentionConfig | GroupedAttentionConfig | CompressedAttentionConfig


@dataclass(frozen=True, kw_only=True)
class HyperConnectionsConfig:
    """Hyper-connections (mHC) keep several copies of the residual, which gates mix."""

    iterations: int  # of Sinkhorn's balancing
    eps: float


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    width: int
    routing: Routing
    layers: tuple[int, ...]
    choice_bias: bool = False
    gate_limit: float = 0.0  # 0 for none
    hash_layers: tuple[int, ...] = ()  # in which the token's id picks the experts
    fp4: bool = False  # beside FP8 in the other matrices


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
    hyper_connections: HyperConnectionsConfig | None = None
    max_positions: int = field(compare=False)
    dtype: str = field(compare=False)
    model_type: str = field(compare=False)
    eos_token_ids: tuple[int, ...] = field(compare=False)
    has_mtp: bool = field(default=False, compare=False)

    @property
    def is_fp8(self) -> bool:
        return self.quantization is not None and self.quantization.method == "fp8"
