"""The numerics fingerprint: a hash of all, besides request and weights, that may change an answer.

Transcripts store it, so the keys spelt out here are frozen, whatever the fields are called. A new
key must be left out at the value that the released models have.
"""

import hashlib
import json
from typing import Any

from deepseek_det_kernels.formats import Routing

from ..version import numerics_version
from .hardware import Hardware
from .model_config import (
    AttentionConfig,
    CompressedAttentionConfig,
    ExpertsConfig,
    IndexerConfig,
    LatentAttentionConfig,
    ModelConfig,
    Quantization,
    StreamsConfig,
)
from .resolution import keeps_fp8
from .rope import Rope
from .server_args import ResolvedArgs

Description = dict[str, Any]


def fingerprint(parts: Description) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _unless(usual: object, **values: object) -> Description:
    return {key: value for key, value in values.items() if value != usual}


def _indexer(indexer: IndexerConfig) -> Description:
    return {
        "heads": indexer.heads,
        "head_dim": indexer.head_dim,
        "top_k": indexer.top_k,
        "interleaved": indexer.interleaved,
        "rounds": indexer.rounds,
    }


def _attention(shape: AttentionConfig) -> Description:
    common = {"heads": shape.heads, "kv_heads": shape.kv_heads, "scale": shape.scale}
    if isinstance(shape, CompressedAttentionConfig):
        return {
            **common,
            "key_dim": shape.head_dim,
            "rope_dim": shape.rope_dim,
            "q_rank": shape.q_lora_rank,
            "output_groups": shape.output_groups,
            "output_rank": shape.output_rank,
            "window": shape.window,
            "ratios": shape.ratios,
            "indexed": shape.indexed,
            "indexer": [shape.index_heads, shape.index_head_dim, shape.index_top_k],
            "rounds_keys": shape.rounds_keys,
        }
    if isinstance(shape, LatentAttentionConfig):
        return {
            **common,
            "key_dim": shape.qk_rope_head_dim,
            "value_dim": shape.kv_lora_rank,
            "nope_dim": shape.qk_nope_head_dim,
            "expanded_value_dim": shape.v_head_dim,
            **_unless(0, q_rank=shape.q_lora_rank),
            **_unless(1e-6, latent_norm_eps=shape.latent_norm_eps),
            **({"indexer": _indexer(shape.indexer)} if shape.indexer else {}),
        }
    return {
        **common,
        "key_dim": shape.head_dim,
        "value_dim": shape.head_dim,
        **_unless(False, qkv_bias=shape.qkv_bias, output_bias=shape.output_bias),
        **_unless(False, qk_norm=shape.qk_norm, sinks=shape.sinks),
        **_unless((), windows=shape.windows),
    }


def _routing(routing: Routing) -> Description:
    return {
        "top_k": routing.top_k,
        **_unless("softmax", scoring=routing.scoring),
        **_unless(1, groups=routing.groups, kept_groups=routing.kept_groups),
        **_unless(1, group_scored_by=routing.group_scored_by, scale=routing.scale),
        **_unless(0, normalize=routing.normalize, shared=routing.shared),
    }


def _experts(experts: ExpertsConfig) -> Description:
    return {
        "count": experts.count,
        "width": experts.width,
        "routing": _routing(experts.routing),
        "layers": experts.layers,
        **_unless(0, choice_bias=experts.choice_bias, gate_limit=experts.gate_limit),
        **_unless((), listed_layers=experts.listed_layers),
        **_unless(False, fp4=experts.fp4),
    }


def _streams(streams: StreamsConfig) -> Description:
    return {"iterations": streams.iterations, "eps": streams.eps}


def _quantization(quantization: Quantization) -> Description:
    return {
        "method": quantization.method,
        **_unless(False, power_of_two_scales=quantization.power_of_two_scales),
    }


def _model(config: ModelConfig) -> Description:
    return {
        "architecture": config.architecture,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "layers": config.layers,
        "norm_eps": config.norm_eps,
        "tied_embeddings": config.tied_embeddings,
        "quantization": config.quantization and _quantization(config.quantization),
        "attention": _attention(config.attention),
        "mlp_width": config.mlp_width,
        "mlp_bias": config.mlp_bias,
        "experts": config.experts and _experts(config.experts),
        **_unless(None, streams=config.streams and _streams(config.streams)),
    }


def _rope(rope: Rope) -> Description:
    return {
        "frequencies": rope.frequencies,
        "interleaved": rope.interleaved,
        **_unless(1, magnitude=rope.magnitude),
    }


def fingerprint_parts(args: ResolvedArgs, config: ModelConfig, hardware: Hardware) -> Description:
    on_cpu = hardware.capability is None
    used = {"torch"} if on_cpu else {"torch", "triton", args.attention_backend}
    quantization: str | None = config.quantization.method if config.quantization else None
    if config.is_fp8 and not keeps_fp8(args, config, hardware):
        quantization = "fp8, dequantized"
    return {
        "numerics_version": numerics_version(args.attention_backend),
        "deterministic": args.enable_deterministic_inference,
        "model": fingerprint(_model(config)),
        "rope": fingerprint(_rope(config.rope.for_context(args.context_length))),
        "dtype": args.dtype,
        "quantization": quantization,
        "attention_backend": args.attention_backend,
        "processor": hardware.cpu if on_cpu else f"sm{hardware.capability}",
        "libraries": {
            name: hardware.libraries[name] for name in hardware.libraries if name in used
        },
    }
