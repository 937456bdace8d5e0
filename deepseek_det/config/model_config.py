"""A model's description, the same whichever form its config.json has."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from deepseek_det_kernels.formats import Routing
from deepseek_det_kernels.weight_formats import FP8_BLOCK

from .rope import Rope

QuantMethod = Literal["fp8", "mxfp4"]
DEEPSEEK_LATENT_NORM_EPS = 1e-6  # DeepSeek's two latent norms ignore rms_norm_eps


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """An indexer picks the `top_k` keys to which a token attends."""

    heads: int
    head_dim: int
    top_k: int
    interleaved: bool  # of its RoPE pairs
    rounds: bool  # its queries and keys to FP8
    reusing_layers: tuple[int, ...] = ()  # these have none, and reuse the choice before theirs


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
        """The width of a head's query as it meets the cache."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def output_dim(self) -> int:
        """The width of a head's result as it leaves the cache."""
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
class SharedEntriesConfig:
    """In V4.1 a few layers make entries or choose among them, and the layers after reuse that."""

    makers: tuple[int, ...]  # the layers that make entries and index keys
    candidate_layer: int | None  # it picks the only blocks of entries that later indexers score
    candidate_blocks: int
    candidate_block_size: int


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionConfig:
    """V4's and V4.1's. One vector is key and value: of a token in the window, or of a group."""

    heads: int
    head_dim: int
    rope_dim: int
    q_lora_rank: int
    output_groups: int
    output_rank: int
    window: int
    ratios: tuple[int, ...]  # per layer, the tokens in a group; 0 for the window alone
    indexed: tuple[bool, ...]  # per layer, whether it has an indexer; in V4 its groups then overlap
    index_heads: int
    index_head_dim: int
    index_top_k: int
    rounds_keys: bool  # to FP8 or FP4, as DeepSeek does
    sharing: SharedEntriesConfig | None = None  # V4.1's form of attention has one

    is_latent: ClassVar = False
    indexer: ClassVar = None
    kv_heads: ClassVar = 1
    sinks: ClassVar = True
    windows: ClassVar[tuple[int, ...]] = ()

    @property
    def is_v41(self) -> bool:
        return self.sharing is not None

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
    hands_on: bool = False  # whether a block reads with the gates of the block before it


@dataclass(frozen=True, kw_only=True)
class EngramConfig:
    """Engram adds rows of large tables to the residual. Hashes of recent tokens pick the rows."""

    layers: tuple[int, ...]
    rows: tuple[int, ...]  # of each of those layers' tables
    longest: int  # n-gram; the shortest has two tokens
    heads: int  # for each length of n-gram
    head_dim: int
    head_rows: int  # each head has a prime number of rows, from this on
    token_classes: int  # how many tokens differ once they are normalized
    pad_token_id: int


@dataclass(frozen=True, kw_only=True)
class DsparkConfig:
    """DSpark drafts a block of tokens in one pass, from hidden states of the served model."""

    layers: int
    block_size: int
    noise_token_id: int
    taps: tuple[int, ...]  # the layers whose input it reads; one past the last for the output
    markov_rank: int
    experts: int
    experts_per_token: int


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
    block: int = FP8_BLOCK  # FP8 has a scale for each square of this side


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
    engram: EngramConfig | None = None
    max_positions: int = field(compare=False)
    dtype: str = field(compare=False)
    model_type: str = field(compare=False)
    eos_token_ids: tuple[int, ...] = field(compare=False)
    has_mtp: bool = field(default=False, compare=False)
    dspark: DsparkConfig | None = field(default=None, compare=False)

    @property
    def is_fp8(self) -> bool:
        return self.quantization is not None and self.quantization.method == "fp8"
