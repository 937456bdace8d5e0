"""Logits against transformers."""

import functools

import pytest
import torch

from deepseek_det.models.synthetic import CONFIGS
from deepseek_det.tokenizer.tokenizer import Tokenizer

from ..helpers import random_prompt, relative_error
from .driver import load, logits
from .reference import reference_logits, reference_model

PROMPT = random_prompt(150)
IN_TRANSFORMERS = [name for name in CONFIGS if not name.startswith("v41")]  # see test_v41.py
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 640}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 640,
    "short_factor": [1 + index / 20 for index in range(12)],
    "long_factor": [1.0 + index for index in range(12)],
}
ROPES = {
    "default": None,
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": YARN,
    "yarn-untruncated": YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
    "yarn-attention-factor": YARN | {"attention_factor": 1.5},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 640,
    },
    "longrope": LONGROPE,
}
GLM = {
    "rope_scaling": None,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 0.1,  # large enough to show which norms use it
    "mlp_layer_types": ["dense", "dense", "sparse"],
}
GLM_5 = GLM | {"architectures": ["GlmMoeDsaForCausalLM"]}
VARIANTS = {
    "latent norms ignore rms_norm_eps": ("v3", {"rms_norm_eps": 0.1}),
    "Llama's RoPE pairs in V3": ("v3", {"rope_interleave": False}),
    "unequal YaRN weights": (
        "v2",
        {"rope_scaling": CONFIGS["v2"]["rope_scaling"] | {"mscale": 1.3}},
    ),
    "Moonlight": ("v3", {"q_lora_rank": None, "rope_scaling": None, "n_group": 1, "topk_group": 1}),
    "Kimi-K2": (
        "v3",
        {"model_type": "kimi_k2", "rope_scaling": CONFIGS["v3"]["rope_scaling"] | {"beta_fast": 1}},
    ),
    "V3.2 in FP8": ("v32", {"quantization_config": CONFIGS["v3-fp8"]["quantization_config"]}),
    "GLM-5": ("v32", GLM_5),
    "GLM-5.2": ("v32", GLM_5 | {"index_topk_freq": 2, "index_skip_topk_offset": 1}),
    "GLM-5.2 with a pattern": ("v32", GLM_5 | {"index_topk_pattern": "FFS"}),
    "GLM-4.7-Flash": ("v3", GLM | {"architectures": ["Glm4MoeLiteForCausalLM"]}),
    "Llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "Qwen2 with windows": ("qwen2", {"use_sliding_window": True}),
    "Qwen3 with biases": ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.1}),
    "Qwen3 in FP8": ("qwen3", {"quantization_config": CONFIGS["v3-fp8"]["quantization_config"]}),
    "Qwen3-MoE with sparse steps": (
        "qwen3-moe",
        {"decoder_sparse_step": 2, "norm_topk_prob": False},
    ),
    "Qwen3-MoE with a dense layer": (
        "qwen3-moe",
        {"mlp_only_layers": [1], "num_experts_per_tok": 1},
    ),
    "Qwen3-MoE with windows": ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 20}),
    "gpt-oss with layer types": (
        "gpt-oss",
        {"layer_types": ["full_attention", *["sliding_attention"] * 2]},
    ),
}


@functools.cache
def expected_for(folder):
    return reference_logits(folder, PROMPT)


def errors_by_token(found, expected):
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


def without_rounded_cache(checkpoint, name):
    """transformers has none. test_v4.py adds it there."""
    is_rounded = CONFIGS[name].get("round_kv_cache")
    return checkpoint(name, round_kv_cache=False) if is_rounded else checkpoint(name)


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_float32_logits_are_within_1e_4_of_transformers(checkpoint, device, name):
    folder = without_rounded_cache(checkpoint, name)
    assert (
        errors_by_token(
            logits(load(folder, device), PROMPT, cuts=[149]), expected_for(folder)
        ).max()
        < 1e-4
    )


@pytest.mark.parametrize("name", ["v2-lite", "v3", "qwen3-moe", "gpt-oss-mxfp4"])
def test_normal_mode_is_as_close(checkpoint, name):
    folder = checkpoint(name)
    found = logits(load(folder), PROMPT, cuts=[149], deterministic=False)
    assert errors_by_token(found, expected_for(folder)).max() < 1e-4


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_bfloat16_logits_are_close_to_transformers(checkpoint, device, name):
    """Judged on the median token: rounding sends a few to other experts."""
    folder = without_rounded_cache(checkpoint, name)
    found = logits(load(folder, device, torch.bfloat16), PROMPT, cuts=[149])
    bound = 0.06 if "index_topk" in CONFIGS[name] else 0.03  # and swaps one of a token's few keys
    assert errors_by_token(found, expected_for(folder)).median() < bound


@pytest.mark.gpu
def test_weights_kept_in_fp8_are_close_to_dequantized_ones(checkpoint):
    """Each product's input is rounded to 4 significant bits.

    Emulated on a CPU, that costs this model 3.4%.
    """
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    folder = checkpoint("v3-fp8")
    found = logits(load(folder, "cuda", torch.bfloat16, keep_fp8=True), PROMPT, cuts=[149])
    assert errors_by_token(found, expected_for(folder)).median() < 0.07


def test_smollm2_is_within_1e_4_of_transformers(smollm, device):
    prompt = Tokenizer(smollm).encode(
        "Natalia sold 48 clips in April, and half as many in May.\nIn all she sold"
    )
    assert (
        errors_by_token(
            logits(load(smollm, device), prompt), reference_logits(smollm, prompt)
        ).max()
        < 1e-4
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_option_means_what_it_does_in_transformers(checkpoint, variant):
    name, changes = VARIANTS[variant]
    folder = checkpoint(name, **changes)
    assert errors_by_token(logits(load(folder), PROMPT), expected_for(folder)).max() < 1e-4


@pytest.mark.parametrize("kind", ROPES)
def test_each_rope_type_is_close_beyond_position_2048(checkpoint, kind):
    folder = checkpoint(
        "llama", num_hidden_layers=1, num_attention_heads=4, rope_scaling=ROPES[kind]
    )
    prompt = random_prompt(2200)
    assert (
        relative_error(logits(load(folder), prompt)[2048:], reference_logits(folder, prompt)[2048:])
        < 1e-4
    )


def test_latent_attention_is_close_beyond_position_2048(checkpoint):
    folder = checkpoint("v3", num_hidden_layers=1)
    prompt = random_prompt(2200)
    assert (
        relative_error(logits(load(folder), prompt)[2048:], reference_logits(folder, prompt)[2048:])
        < 1e-4
    )


def test_the_context_length_and_not_the_prompt_picks_longropes_factors(checkpoint):
    folder = checkpoint("llama", num_hidden_layers=1, rope_scaling=LONGROPE)
    assert relative_error(logits(load(folder, context=640), PROMPT), expected_for(folder)) < 1e-4
    assert relative_error(logits(load(folder, context=641), PROMPT), expected_for(folder)) > 1e-2


@pytest.mark.parametrize(
    "name", [name for name in IN_TRANSFORMERS if "quantization_config" not in CONFIGS[name]]
)
def test_a_checkpoint_that_transformers_saved_gives_the_same_logits(checkpoint, tmp_path, name):
    reference_model(checkpoint(name)).save_pretrained(tmp_path, max_shard_size="1MB")
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    saved = load(tmp_path)
    published = load(checkpoint(name))
    assert saved.config == published.config  # so the fingerprint is the same too
    assert torch.equal(logits(saved, PROMPT[:40]), logits(published, PROMPT[:40]))
