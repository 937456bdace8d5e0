"""What config.json means, and what is refused."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepseek_det.config.files import model_folder
from deepseek_det.distributed.parallel import Shard
from deepseek_det.errors import StartupError
from deepseek_det.layers.ops import pick_ops
from deepseek_det.models.families import build_decoder, parse_config, read_config
from deepseek_det.models.synthetic import CONFIGS
from deepseek_det.weights.table import WeightTable

from ..models.shapes import V2_LITE, V3

FP8 = V3["quantization_config"]
UE8M0 = FP8 | {"scale_fmt": "ue8m0"}
KIMI = V3 | {
    "rope_theta": 50000.0,
    "rope_scaling": V3["rope_scaling"] | {"factor": 32.0, "beta_fast": 1.0},
}
MOONLIGHT = V3 | {"rope_theta": 50000.0, "rope_scaling": None}


@pytest.mark.parametrize(
    ("values", "scale"),
    [(V2_LITE, 0.1147214), (V3, 0.1352338), (KIMI, 0.1308608), (MOONLIGHT, 0.0721688)],
)
def test_yarn_scales_the_whole_score_and_leaves_cos_and_sin(values, scale):
    config = parse_config(values)
    assert config.attention.scale == pytest.approx(scale, abs=1e-7)
    assert (config.rope.magnitude, config.rope.interleaved) == (1, True)


@pytest.mark.parametrize(("values", "low", "high"), [(V3, 10, 23), (KIMI, 19, 20)])
def test_yarn_slows_the_published_range_of_frequencies(values, low, high):
    plain = parse_config(values | {"rope_scaling": None}).rope.frequencies
    ratios = [
        first / second
        for first, second in zip(plain, parse_config(values).rope.frequencies, strict=True)
    ]
    factor = values["rope_scaling"]["factor"]
    assert ratios[: low + 1] == [1] * (low + 1) and ratios[high:] == pytest.approx(
        [factor] * (32 - high)
    )
    assert all(1 < ratio < factor for ratio in ratios[low + 1 : high])


def test_mscale_alone_multiplies_cos_and_sin():
    config = parse_config(
        V3 | {"rope_scaling": V3["rope_scaling"] | {"mscale": 0.707, "mscale_all_dim": 0}}
    )
    assert (config.rope.magnitude, config.attention.scale) == pytest.approx((1.2608038, 192**-0.5))


@pytest.mark.parametrize(
    ("changes", "rounds"),
    [
        ({"quantization_config": UE8M0}, True),
        ({"quantization_config": UE8M0, "round_kv_cache": False}, False),
        ({"quantization_config": UE8M0, "architectures": ["GlmMoeDsaForCausalLM"]}, False),
        ({"quantization_config": FP8}, False),
        ({}, False),
        ({"round_kv_cache": True}, True),
    ],
)
def test_only_v32_as_published_rounds_its_indexer_by_default(changes, rounds):
    values = CONFIGS["v32"] | {"index_head_dim": 128} | changes
    assert parse_config(values).attention.indexer.rounds == rounds


def test_moe_layer_freq_is_honoured():
    values = V3 | {"num_hidden_layers": 9, "moe_layer_freq": 2}
    assert parse_config(values).experts.layers == (4, 6, 8)
    assert parse_config(values | {"num_hidden_layers": 4}).experts is None


@pytest.mark.parametrize(
    ("name", "changes", "total"),
    [
        ("v2", {"norm_topk_prob": False}, 4.0 * 3 / 12),
        ("v2", {"norm_topk_prob": True}, 1),  # normalized, and then not scaled
        ("v2", {"norm_topk_prob": True, "num_experts_per_tok": 1}, 4.0 / 12),
        ("v3", {}, 2.5),
        ("v3", {"num_experts_per_tok": 1}, 2.5 * 0.5),
    ],
)
def test_routed_weights_are_normalized_and_scaled_as_deepseek_does(name, changes, total):
    routing = parse_config(CONFIGS[name] | changes).experts.routing
    weights, _, _ = pick_ops("cpu", deterministic=True).route(torch.zeros(1, 12), None, routing)
    assert weights[0, : routing.top_k].sum().item() == pytest.approx(total)


def test_absent_keys_take_the_familys_defaults():
    for name, keys in {
        "v3": ["topk_method", "scoring_func"],
        "gpt-oss": ["attention_bias", "rope_theta"],
    }.items():
        assert parse_config(CONFIGS[name] | dict.fromkeys(keys)) == parse_config(CONFIGS[name])
    assert parse_config(CONFIGS["v3"] | {"n_shared_experts": None}).experts.routing.shared == 0
    assert parse_config(CONFIGS["gpt-oss"] | {"torch_dtype": None}).dtype == "bfloat16"


def test_fewer_layers_need_no_shorter_list_of_layer_types():
    values = CONFIGS["gpt-oss"] | {
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "num_hidden_layers": 3,
    }
    assert parse_config(values).attention.windows == (37, 0, 37)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stop_ids_come_from_the_generation_config_too(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["v3"]), encoding)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 7]}), encoding)
    assert read_config(tmp_path).eos_token_ids == (1, 7, 9)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": "9"}), encoding)
    with pytest.raises(StartupError, match='^generation_config.json: eos_token_id is "9"'):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "v3",
            {"architectures": ["MixtralForCausalLM"]},
            "unknown architecture MixtralForCausalLM",
        ),
        (
            "v3",
            {"architectures": ["MambaForCausalLM"]},
            "unknown architecture MambaForCausalLM",
        ),
        ("v4", {"kv_source_layer_ids": [1]}, "whose architecture is DeepseekV41ForCausalLM"),
        ("v41", {"kv_source_layer_ids": [1, 2, 3]}, "must list all of kv_source_layer_ids"),
        ("v41", {"kv_source_layer_ids": [1]}, "layer 3 needs the ratio of the last layer"),
        ("v41", {"candidate_source_layer_id": 1}, "no later layer may be in kv_source"),
        ("v41", {"candidate_block_size": 3}, "must be a power of two"),
        ("v41", {"candidate_topk_blocks": 2}, "must hold index_topk entries"),
        ("v41", {"engram_num_embeddings": [1362, 1551]}, "layer 3's heads need 1552 rows"),
        ("v41", {"engram_head_dim": 48}, "multiple of 32"),
        ("v41", {"dspark_target_layer_ids": [6, 5]}, "must rise"),
        ("v4", {"compress_ratios": [0, 2, 1]}, "each must be 0, 4 or 128"),
        ("v4", {"compress_ratios": [0, 4]}, "an entry for each of 3 layers"),
        ("v4", {"hc_mult": 2}, "hc_mult is 2"),
        ("v4", {"o_groups": 3}, "o_groups is 3"),
        ("v4-fp4", {"index_head_dim": 48}, "rounding to FP4 needs a power of two"),
        ("v4-fp4", {"moe_intermediate_size": 40}, "FP4 experts need a multiple of 128"),
        ("v32", {"indexer_types": ["shared", "full", "full"]}, "first layer has no earlier"),
        ("v32", {"index_topk_pattern": "FS"}, "index_topk_pattern .* for 3 layers"),
        ("v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("v3", {"index_topk": 2048}, "has no sparse attention"),
        ("v3", {"architectures": None}, "architectures"),
        ("v3", {"quantization_config": {"quant_method": "awq"}}, 'quant_method is "awq"'),
        ("v3", {"quantization_config": {"quant_method": "mxfp4"}}, 'quant_method is "mxfp4"'),
        ("v3", {"quantization_config": FP8 | {"weight_block_size": None}}, "weight_block_size"),
        ("v3", {"quantization_config": FP8 | {"fmt": "e5m2"}}, 'fmt is "e5m2"'),
        ("v3", {"quantization_config": FP8 | {"activation_scheme": "static"}}, "activation_scheme"),
        ("v3", {"scoring_func": "tanh"}, 'scoring_func is "tanh"'),
        ("v3", {"n_group": 5}, "n_group is 5"),
        ("v3", {"num_experts_per_tok": 7}, "num_experts_per_tok is 7"),
        ("v3", {"kv_lora_rank": None}, "kv_lora_rank"),
        ("v4", {"sliding_window": 1, "compress_ratios": [0, 0, 0]}, "sliding_window is 1"),
        (
            "llama",
            {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
            'rope_scaling.type is "dynamic"',
        ),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic"}},
            'rope_parameters.rope_type is "dynamic"',
        ),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("llama", {"num_key_value_heads": 5}, "num_key_value_heads is 5"),
        (
            "qwen3",
            {"dual_chunk_attention_config": {"chunk_size": 262144}},
            "dual_chunk_attention_config",
        ),
        ("qwen3", {"layer_types": ["sliding_attention"] * 3}, "sliding_window"),
        ("qwen3-moe", {"num_experts_per_tok": 13}, "only 12 experts"),
        ("gpt-oss", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gpt-oss", {"quantization_config": FP8}, 'quant_method is "fp8"'),
        ("gpt-oss", {"rope_theta": 1}, "rope_theta is 1"),
        ("gpt-oss-mxfp4", {"intermediate_size": 176}, "intermediate_size is 176"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(name, changes, message):
    with pytest.raises(StartupError, match=message):
        parse_config(CONFIGS[name] | changes)


@settings(max_examples=400)
@given(st.sampled_from(list(CONFIGS)), st.data())
def test_any_odd_value_is_either_served_or_refused_clearly(name, data):
    values = json.loads(json.dumps(CONFIGS[name]))
    section = data.draw(
        st.sampled_from([values, *(item for item in values.values() if isinstance(item, dict))])
    )
    odd = [None, True, -1, 0, 1, 7, 0.5, float("nan"), float("inf"), "", "8", [], [[]], ["x"], {}]
    section[data.draw(st.sampled_from(sorted(section)))] = data.draw(st.sampled_from(odd))
    try:
        config = parse_config(values)
        build_decoder(config, WeightTable(torch.float32, torch.device("meta")))
    except StartupError as error:
        assert str(error).startswith(("config.json: ", "unknown architecture"))
    else:
        assert config.rope.rotary(4, torch.device("cpu")).table.isfinite().all()


def test_a_tensor_parallel_size_that_does_not_divide_the_model_is_refused():
    with pytest.raises(
        StartupError, match="--tp-size 5 does not divide the model's 12 attention heads"
    ):
        build_decoder(
            parse_config(CONFIGS["gpt-oss"]),
            WeightTable(torch.float32, torch.device("meta"), Shard(0, 5)),
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "No such file"), ('{"architectures": [', "not valid JSON"), ("[]", "JSON object")],
)
def test_an_unreadable_config_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(StartupError, match=f"config.json.*{message}"):
        read_config(tmp_path)


def test_a_path_that_is_no_folder_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(StartupError, match="absent is not a folder$"):
        model_folder(str(tmp_path / "absent"))
