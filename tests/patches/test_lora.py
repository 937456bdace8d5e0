"""LoRA merged on the fly: the server's bits, and PEFT's own numbers."""

import pytest
import torch
from transformers import FineGrainedFP8Config

from deepseek_det.errors import StartupError
from deepseek_det_patches import merged_weights, patch_model, unpatch_model
from tests.helpers import assert_same_bits, relative_error, small_engine

from .trainers import gradients, load, made_up, rescored, sample, sampled

peft = pytest.importorskip("peft")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TARGETS = {
    "llama": {"target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"]},
    "v3": {"target_modules": "all-linear"},
    "gpt-oss": {"target_modules": ["o_proj"], "target_parameters": EXPERTS},
    "v4": {"target_modules": "all-linear"},
    "v41": {
        "target_modules": "all-linear",
        "target_parameters": [name.replace("mlp", "ffn") for name in EXPERTS],
    },
}
NAMES = [pytest.param(name, marks=pytest.mark.slow) if "v4" in name else name for name in TARGETS]


def adapted(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=2, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize("name", NAMES)
def test_the_server_with_merged_weights_has_the_trainers_bits(checkpoint, device, name):
    model = adapted(load(checkpoint(name), torch.bfloat16, device), **TARGETS[name])
    patch_model(model)
    with small_engine(checkpoint(name), device) as engine:
        before = sample(engine, lengths=(3, 21))
        engine.update_weights_from_tensor(merged_weights(model))
        after = sample(engine, lengths=(3, 21))
    assert not torch.equal(sampled(before), sampled(after))
    for style in ("left", "packed"):
        assert_same_bits(rescored(model, after, style), sampled(after))
    with model.disable_adapter():
        assert_same_bits(rescored(model, before), sampled(before))


@pytest.mark.parametrize("name", ["llama", "v3", "gpt-oss"])
def test_logprobs_and_gradients_are_close_to_pefts_own(checkpoint, name):
    model = adapted(load(checkpoint(name)), **TARGETS[name])
    rollouts = made_up(7, 30)
    patch_model(model)
    logprobs = rescored(model, rollouts)
    found = gradients(model, rollouts)
    unpatch_model(model)
    assert relative_error(logprobs, rescored(model, rollouts)) < 1e-5
    expected = gradients(model, rollouts)
    assert any("experts" in key for key in found) == (name != "llama")
    assert max(relative_error(found[key], expected[key]) for key in expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v4", "v41"])
def test_an_adapters_gradients_follow_from_its_merged_weights(checkpoint, name):
    """PEFT's own forward pass is no reference here: it does not know V4's grouped projection."""
    model = adapted(load(checkpoint(name)), **TARGETS[name])
    merged = load(checkpoint(name))
    merged.load_state_dict(dict(merged_weights(model)))
    patch_model(model)
    patch_model(merged)
    rollouts = made_up(7, 40)
    found = gradients(model, rollouts)
    whole = gradients(merged, rollouts)
    layers = model.get_base_model().named_modules()
    linear = {key: layer for key, layer in layers if isinstance(layer, peft.tuners.lora.Linear)}
    linear = {key: layer for key, layer in linear.items() if "indexer" not in key}
    assert len(linear) > 20
    for key, layer in linear.items():
        grad = whole[f"{key}.weight"] * layer.scaling["default"]
        down, up = layer.lora_A.default.weight, layer.lora_B.default.weight
        assert relative_error(down.grad, up.T @ grad) < 1e-4, key
        assert relative_error(up.grad, grad @ down.T) < 1e-4, key
    assert all((grad is None) == ("indexer" in key) for key, grad in found.items())


def test_an_adapter_that_is_added_after_the_patch_or_merged_by_peft_counts_once(checkpoint):
    model = load(checkpoint("llama"))
    patch_model(model)
    rollouts = made_up(9)
    plain = rescored(model, rollouts)
    model = adapted(model, target_modules=["q_proj"])
    logprobs = rescored(model, rollouts)
    model.merge_adapter()
    assert relative_error(rescored(model, rollouts), logprobs) < 1e-5
    assert relative_error(plain, logprobs) > 1e-3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_dropout": 0.1}, "lora_dropout"),
        ({"use_dora": True}, "DoRA"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
    ],
)
def test_what_cannot_be_merged_is_refused(checkpoint, options, cause):
    model = adapted(load(checkpoint("llama")), **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(StartupError, match=cause):
        patch_model(model)


def test_other_adapters_are_refused(checkpoint):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(StartupError, match="PromptTuningConfig"):
        patch_model(peft.get_peft_model(load(checkpoint("llama")), config))


def test_an_fp8_checkpoint_is_served_and_trained_dequantized_with_no_gap(checkpoint, device):
    # transformers dequantizes whole blocks only.
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 128)
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder = checkpoint("qwen3", quantization_config=fp8, num_hidden_layers=1, **sizes)
    dequantizing = FineGrainedFP8Config(dequantize=True)
    model = load(folder, torch.bfloat16, device, quantization_config=dequantizing)
    patch = patch_model(model)
    override = '{"quantization_config": null}'
    with small_engine(folder, device, json_model_override_args=override) as engine:
        assert engine.fingerprint == patch.fingerprint
        rollouts = sample(engine, lengths=(3, 21))
        assert_same_bits(rescored(model, rollouts), sampled(rollouts))
        model.model.layers[0].mlp.up_proj.weight.data.mul_(1.01)
        engine.update_weights_from_tensor(model.state_dict())
        rollouts = sample(engine, lengths=(3, 21))
        assert_same_bits(rescored(model, rollouts), sampled(rollouts))
