"""Whatever transformers or another library does to a patched model, it is right or it is loud."""

import copy
from types import MethodType

import pytest
import torch
import transformers

from deepseek_det import StartupError
from deepseek_det_patches import patch_model
from deepseek_det_patches.trainer import patch as patch_module
from tests.helpers import assert_same_bits, random_prompt

from .trainers import load

IDS = torch.tensor([random_prompt(12)])
BODY = transformers.models.llama.modeling_llama.LlamaModel


@pytest.fixture
def model(checkpoint):
    return load(checkpoint("llama"))


@pytest.fixture
def unchecked():
    patch_module._check_once.cache_clear()


def test_changes_of_mode_keep_the_patch(model):
    with patch_model(model) as patch:
        expected = patch._forwards.direct_logits(IDS)
        for training in (True, False, True):
            assert_same_bits(model.train(training)(IDS).logits, expected)


@pytest.mark.parametrize("name", ["past_key_values", "cache"])
def test_the_cache_is_taken_under_either_name(model, name):
    patch_model(model)
    cache = transformers.DynamicCache(config=model.config)
    parts = [model(part, **{name: cache}).logits for part in IDS.split(7, 1)]
    assert_same_bits(torch.cat(parts, 1), model(IDS).logits)


@pytest.mark.parametrize(
    "name", ["model", "model.embed_tokens", "model.layers.1", "model.norm", "lm_head"]
)
def test_a_module_that_loses_the_patch_fails_the_pass(model, name):
    patch_model(model)
    model(IDS)
    for spoilt in (copy.deepcopy(model), model):
        module = spoilt.get_submodule(name)
        del module.forward
        if name == "model.layers.1":  # its own forward could not take the patch's mask
            module.forward = lambda hidden, **options: hidden
        with pytest.raises(StartupError, match=f"{name}\\b.*replaced or skipped"):
            spoilt(IDS)


def test_a_forward_that_wraps_the_patch_is_welcome(model):
    patch_model(model)
    expected = model(IDS).logits
    inner = model.model.norm.forward
    model.model.norm.forward = lambda x: inner(x)
    assert_same_bits(model(IDS).logits, expected)


def test_an_unknown_argument_is_refused_and_a_trainers_usual_ones_are_not(model):
    patch_model(model)
    with pytest.raises(ValueError, match="does not know the argument 'history'"):
        model(IDS, history=[])
    usual = {"labels": IDS, "num_items_in_batch": 11, "token_type_ids": 0 * IDS}
    assert_same_bits(model(IDS, **usual).logits, model(IDS).logits)


def scale_the_result(output):
    output.last_hidden_state = output.last_hidden_state * 1.001


def forget_the_cache(output):
    for name in output.keys() & {"past_key_values", "cache"}:
        output[name] = transformers.DynamicCache()


@pytest.mark.parametrize(
    ("change", "cause"),
    [(scale_the_result, "arithmetic of its own"), (forget_the_cache, "continues from a cache")],
)
def test_a_release_that_runs_the_model_otherwise_is_refused(
    model, change, cause, unchecked, monkeypatch
):
    stock = BODY.forward

    def forward(self, **arguments):
        output = stock(self, **arguments)
        change(output)
        return output

    forward.__wrapped__ = stock
    monkeypatch.setattr(BODY, "forward", forward)
    with pytest.raises(StartupError, match=cause):
        patch_model(model)
    assert "forward" not in vars(model.model)


def test_a_release_in_which_checkpointing_would_do_nothing_is_refused(
    model, unchecked, monkeypatch
):
    layer = transformers.modeling_layers.GradientCheckpointingLayer
    monkeypatch.setattr(layer, "__call__", torch.nn.Module.__call__)
    with pytest.raises(StartupError, match="checkpointing does not recompute"):
        patch_model(model)


def test_the_check_draws_none_of_the_callers_random_numbers(model, unchecked):
    before = torch.get_rng_state()
    with torch.inference_mode():
        patch_model(model)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_check_passes_under_a_gpu_trainers_precision_and_leaves_it(model, unchecked):
    torch.set_float32_matmul_precision("medium")
    try:
        patch_model(model)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_hub_kernels_are_off_while_the_patch_is_on(model):
    if not getattr(model, "use_kernels", False):
        pytest.skip("this transformers does not use them by default")
    norm = model.model.norm
    norm.forward = MethodType(type(norm).forward, norm)  # as on a GPU that the hub has one for
    norm._kernel_repo = None
    with patch_model(model) as patch:
        assert not model.use_kernels
        assert_same_bits(model.train()(IDS).logits, patch._forwards.direct_logits(IDS))
    assert model.use_kernels
