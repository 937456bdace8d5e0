"""Small models with random weights, saved in the published format.

The demo and the tests serve them.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ..weights.deepseek_v4 import stored_name
from ..weights.formats import scales_shape
from ..weights.names import SCALES
from ..weights.table import WeightTable
from .families import build_decoder, build_drafter, parse_config, random_source

_YARN = {
    "type": "yarn",
    "factor": 40,
    "original_max_position_embeddings": 128,
    "beta_fast": 32,
    "beta_slow": 1,
}
_COMMON = {
    "vocab_size": 520,
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 3,
    "hidden_act": "silu",
    "max_position_embeddings": 5120,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "torch_dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}
_V2_LITE = _COMMON | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 12,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 40,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
_V2 = _V2_LITE | {
    "q_lora_rank": 56,
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 4.0,
}
_V3 = _V2 | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "n_shared_experts": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
# With so many heads, hardly a key has no positive product, so transformers meets no ties.
_V32 = _V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 20,
    "index_head_dim": 28,
    "index_topk": 24,
}
# Its pages have 12 tokens. transformers does not round the cache, so this one does not either.
_V4 = _COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_attention_heads": 4,
    "head_dim": 88,
    "qk_rope_head_dim": 12,
    "q_lora_rank": 56,
    "o_groups": 2,
    "o_lora_rank": 20,
    "sliding_window": 11,
    "compress_ratios": [0, 4, 128],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 12},
    "index_n_heads": 20,
    "index_head_dim": 32,
    "index_topk": 6,
    "round_kv_cache": False,
    "hc_sinkhorn_iters": 3,
    "num_hash_layers": 1,
    "moe_intermediate_size": 40,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "rope_scaling": _YARN,
}
del _V4["intermediate_size"]
_V4_ONLY = ("architectures", "model_type", "compress_rates", "num_hash_layers")
# It has a layer of every kind, and three at its end that only a prompt's last rows must pass.
_V41_TEXT = {key: value for key, value in _V4.items() if key not in _V4_ONLY} | {
    "num_hidden_layers": 7,
    "compress_ratios": [0, 2, 2, 1, 1, 1, 1, 0, 0],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 5,
    "candidate_block_size": 4,
    "engram_layer_ids": [1, 3],
    "engram_num_embeddings": [1362, 1552],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 200,
    "engram_n_heads": 2,
    "engram_head_dim": 64,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 491,
    "num_nextn_predict_layers": 2,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 519,
    "dspark_target_layer_ids": [5, 6],
    "dspark_markov_rank": 24,
    "dspark_n_routed_experts": 4,
    "dspark_num_experts_per_tok": 2,
}
_V41 = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "text_config": _V41_TEXT,
}
_GROUPED = _COMMON | {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 24}
_GPT_OSS = _GROUPED | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "attention_bias": True,
    "intermediate_size": 160,
    "num_local_experts": 10,
    "num_experts_per_tok": 3,
    "sliding_window": 37,
    "swiglu_limit": 7.0,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 40.0,
        "original_max_position_embeddings": 128,
        "truncate": False,
    },
}
_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}

# What turns two of the small models' heads into those that FA3 has kernels for.
PUBLISHED_HEADS: dict[str, dict[str, int]] = {
    "v2-lite": {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    "llama": {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
}

# Hardly a size is a power of two, so that every mask is at work.
CONFIGS: dict[str, dict[str, Any]] = {
    "v2-lite": _V2_LITE,
    "v2": _V2,
    "v3": _V3,
    "v3-fp8": _V3
    | {
        "hidden_size": 160,
        "moe_intermediate_size": 144,
        "q_lora_rank": 144,
        "quantization_config": _FP8,
    },
    "v32": _V32,
    "v32-fp8": _V32
    | {
        "index_head_dim": 32,
        "round_kv_cache": True,
        "quantization_config": _FP8 | {"scale_fmt": "ue8m0"},
    },
    "v4": _V4,
    "v4-fp4": _V4
    | {
        "hidden_size": 128,
        "moe_intermediate_size": 128,
        "round_kv_cache": True,
        "expert_dtype": "fp4",
        "quantization_config": _FP8 | {"scale_fmt": "ue8m0"},
    },
    "v41": _V41,
    "v41-fp4": _V41
    | {
        "text_config": _V41_TEXT
        | {
            "hidden_size": 128,
            "q_lora_rank": 128,
            "head_dim": 64,
            "moe_intermediate_size": 128,
            "round_kv_cache": True,
        },
        "quantization_config": _FP8
        | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
    },
    "llama": _GROUPED | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "qwen2": _GROUPED
    | {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "num_key_value_heads": 2,
        "use_sliding_window": False,
        "sliding_window": 16,
        "max_window_layers": 1,
    },
    "qwen3": _GROUPED | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"},
    "qwen3-moe": _GROUPED
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
    },
    "gpt-oss": _GPT_OSS,
    "gpt-oss-mxfp4": _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
}


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """One token per byte, then made-up words up to the vocabulary's size."""
    tokens = ["<bos>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġw{index}" for index in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "<bos>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    settings = {
        "bos_token": "<bos>",
        "eos_token": "<eos>",
        "add_bos_token": True,
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _as_v4_is_published(item: tuple[str, torch.Tensor]) -> tuple[str, torch.Tensor]:
    name, tensor = item
    if name.endswith(SCALES):
        tensor = tensor.to(torch.float8_e8m0fnu)
    elif tensor.dtype == torch.uint8 and name.endswith(".scale"):
        tensor = tensor.view(torch.float8_e8m0fnu)
    elif tensor.dtype == torch.uint8:
        tensor = tensor.view(torch.float8_e4m3fn if ".engram." in name else torch.int8)
    return stored_name(name), tensor


def write_checkpoint(folder: Path, values: dict[str, Any]) -> Path:
    """Write the weights that `--load-format dummy` gives on a CPU, for the config `values`."""
    config = parse_config(values)
    table = WeightTable(torch.float32, torch.device("meta"))
    dtype = getattr(torch, config.dtype)
    decoder = build_decoder(config, table)
    if config.has_mtp or config.dspark:
        build_drafter(config, table, decoder)
    source = random_source(torch.device("cpu"), config)
    tensors = {}
    for name, ((piece, *_), *_) in table.placements.items():
        tensors[name] = source.read(name, piece.shape, ())
        if source.is_fp8(name):
            shape = scales_shape(piece.shape, table.fp8_block)
            tensors[name + SCALES] = source.read(name + SCALES, shape, ())
        elif tensors[name].is_floating_point() and not name.endswith("e_score_correction_bias"):
            tensors[name] = tensors[name].to(dtype)
    if config.hyper_connections:
        tensors = dict(map(_as_v4_is_published, tensors.items()))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(values, indent=2))
    write_tokenizer(folder, config.vocab_size)
    return folder
