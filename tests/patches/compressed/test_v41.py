"""The trainer on DeepSeek-V4.1. Lengths go past the window, `index_topk` and the candidates."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file

from deepseek_det import StartupError
from deepseek_det.weights.deepseek_v4 import published_tensors
from deepseek_det_patches import (
    DeepseekV41ForCausalLM,
    dequantize_checkpoint,
    patch_model,
    sequence_logprobs,
)
from deepseek_det_patches.trainer.backward import sparse
from deepseek_det_patches.trainer.quantized import masters
from tests.helpers import assert_same_bits, random_prompt, same_bits, small_engine

from ..test_gradients import memory_growth, worst_error
from ..test_sparse import assert_checkpointing_keeps_the_gradients, trained
from ..test_trainer_equals_server import assert_equal_in_every_batch
from ..trainers import gradients, load, made_up, rescored, sample, sampled
from .v41_reference import Reference

slow = pytest.mark.slow
# Engram comes first, and a layer without entries lies between their maker and their readers.
ODD = {
    "engram_layer_ids": [0, 3],
    "compress_ratios": [2, 0, 2, 1, 1, 1, 0],
    "kv_source_layer_ids": [0, 3],
    "index_source_layer_ids": [0, 2, 3, 5],
}
# As published, but for the hidden size and the numbers of heads, experts and candidates.
WIDE = {
    "hidden_size": 256,
    "num_attention_heads": 16,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "rms_norm_eps": 1e-20,
    "sliding_window": 128,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "candidate_topk_blocks": 100,
    "candidate_block_size": 8,
    "hc_sinkhorn_iters": 20,
    "engram_head_dim": 256,
    "max_position_embeddings": 2048,
}


@pytest.mark.parametrize(
    ("dtype", "changes"),
    [
        ("bfloat16", {"round_kv_cache": True}),
        pytest.param("float32", ODD, marks=slow),
        pytest.param("float16", {}, marks=slow),
    ],
)
def test_the_trainer_has_the_samplers_bits_before_and_after_an_update(
    checkpoint, device, dtype, changes
):
    folder = checkpoint("v41", **changes)
    model = load(folder, getattr(torch, dtype), device)
    with small_engine(folder, device, dtype=dtype) as engine, patch_model(model) as patch:
        assert patch.fingerprint == engine.fingerprint
        before = assert_equal_in_every_batch(engine, model, lengths=(1, 60), new_tokens=3)
        rescored(model.train(), before).mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.05).step()
        assert not same_bits(rescored(model, before, temperature=0.7), sampled(before))

        engine.update_weights_from_tensor(model.state_dict())
        (after,) = sample(engine, lengths=(50,), new_tokens=3)
        found = sequence_logprobs(model, torch.tensor([after.tokens], device=device), last=3)
        assert_same_bits(found[0].cpu(), after.logprobs)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_quantized_bits_hold_at_the_published_sizes_past_the_top_k(
    checkpoint, tmp_path, device
):
    published = checkpoint("v41-fp4", **WIDE)
    model = load(dequantize_checkpoint(published, tmp_path), torch.bfloat16, device).train()
    flags = {"max_total_tokens": 8192, "context_length": 2048, "chunked_prefill_size": 512}
    with small_engine(published, device, **flags) as engine:
        rollouts = sample(engine, lengths=(5, 301, 1101))
    patch_model(model, quantize_like=published)
    assert_same_bits(rescored(model, rollouts, "packed"), sampled(rollouts))
    first, second = (trained(gradients(model, rollouts[:2])) for _ in range(2))
    for name, grad in first.items():
        assert grad.isfinite().all(), name
        assert_same_bits(second[name], grad)


def by_published_name(found):
    stored = published_tensors({name: tuple(grad.shape) for name, grad in found.items()})
    return {name: found[own].cpu()[part] for name, (own, _, part) in stored.items()}


@pytest.mark.parametrize(
    ("changes", "most"),
    [
        ({}, 3e-3),
        pytest.param(ODD, 3e-3, marks=slow),
        pytest.param({"engram_layer_ids": []}, 1e-4, marks=slow),
    ],
    ids=["usual", "odd", "no Engram"],
)
def test_gradients_are_close_to_float64_autograd(checkpoint, device, changes, most, monkeypatch):
    """Engram's gate takes a score's square root, whose slope near 0 magnifies float32's errors."""
    monkeypatch.setattr(sparse, "SLAB", 2**15)  # several slabs, which cut across sequences
    folder = checkpoint("v41", **changes)
    rollouts = made_up(13, 2, 61)
    expected = Reference(folder).gradients(rollouts)
    model = load(folder, device=device).train()
    patch_model(model)
    for style in ("left", "packed"):
        found = by_published_name(trained(gradients(model, rollouts, style)))
        assert worst_error(found, expected)[0] < most


@slow
@pytest.mark.parametrize("change", [{"index_topk": 7}, {"candidate_topk_blocks": 20}], ids=str)
def test_other_choices_give_other_gradients(checkpoint, change):
    rollouts = made_up(61)
    model = load(checkpoint("v41", **change))
    patch_model(model)
    found = by_published_name(trained(gradients(model, rollouts)))
    assert worst_error(found, Reference(checkpoint("v41")).gradients(rollouts))[0] > 0.05


@slow
@pytest.mark.parametrize("changes", [{}, ODD], ids=["usual", "odd"])
def test_bfloat16_gradients_repeat_with_checkpointing_or_without(checkpoint, changes):
    model = load(checkpoint("v41", **changes), torch.bfloat16).train()
    patch_model(model)
    assert_checkpointing_keeps_the_gradients(model, made_up(9, 60))


@slow
def test_memory_is_linear_in_the_length(checkpoint, monkeypatch):
    monkeypatch.setattr("deepseek_det_kernels.cpu.compressed.attention.SLAB", 2**18)
    monkeypatch.setattr("deepseek_det_kernels.cpu.compressed.attention.MOST_LISTED", 2**14)
    monkeypatch.setattr(sparse, "SLAB", 2**18)
    model = load(checkpoint("v41"))
    patch_model(model)
    assert max(memory_growth(model)) < 4.5


@slow
def test_a_saved_model_is_served_and_loaded_with_its_tables(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("v41"), tmp_path / "source")
    saved = tmp_path / "saved"
    model = DeepseekV41ForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    patch_model(model)
    gradients(model, made_up(9))
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    shutil.rmtree(source)
    assert copy.deepcopy(model).engram_tables is model.engram_tables
    model.save_pretrained(saved)
    with pytest.raises(StartupError, match="Engram needs the model's tokenizer"):
        patch_model(load(saved))
    for file in checkpoint("v41").glob("tokenizer*"):
        shutil.copy(file, saved)
    loaded = load(saved, torch.bfloat16)
    with small_engine(saved) as engine, patch_model(loaded) as patch:
        assert patch.fingerprint == engine.fingerprint
        rollouts = sample(engine, lengths=(40,))
        for own in (model, loaded):
            assert_same_bits(rescored(own, rollouts), sampled(rollouts))


@slow
def test_the_masters_tables_are_written_in_slabs(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(masters, "TABLE_ROWS", 500)
    stored = load_file(checkpoint("v41-fp4") / "model.safetensors")
    tables = load(dequantize_checkpoint(checkpoint("v41-fp4"), tmp_path)).engram_tables.tensors
    assert len(tables) == 2
    for name, table in tables.items():
        scales = stored[name.replace("weight", "scale")].float().repeat_interleave(32, 1)
        assert torch.equal(table.float(), stored[name].float() * scales)


@slow
def test_the_usual_inputs_work_and_the_others_are_refused(checkpoint):
    model = load(checkpoint("v41"))
    ids = torch.tensor([random_prompt(6)])
    with pytest.raises(StartupError, match="call patch_model first"):
        model(ids)
    patch_model(model)
    output = model(ids, labels=ids, output_hidden_states=True)
    assert output.loss.item() == pytest.approx(-sequence_logprobs(model, ids).mean().item())
    assert len(output.hidden_states) == 8
    model(ids[:, :1]).logits.sum().backward()  # it completes no group of two
    whole = model.generate(ids, max_new_tokens=1, do_sample=False, use_cache=False)
    assert whole[0, -1] == output.logits[0, -1].argmax()
    with pytest.raises(ValueError, match="use_cache=False"):
        model.generate(ids, max_new_tokens=1)
    with pytest.raises(ValueError, match="no balancing loss"):
        model(ids, output_router_logits=True)
    with pytest.raises(StartupError, match="load the masters"):
        load(checkpoint("v41-fp4"))
