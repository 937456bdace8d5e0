"""The trainer patch on DeepSeek-V4. Lengths go past the window, both ratios and `index_topk`."""

import pytest
import torch

from deepseek_det.models.synthetic import CONFIGS, write_checkpoint
from deepseek_det_patches import patch_model
from deepseek_det_patches.trainer.backward import sparse
from tests.helpers import assert_same_bits, random_prompt, same_bits, small_engine

from ..test_gradients import memory_growth, worst_error
from ..test_sparse import assert_checkpointing_keeps_the_gradients, trained
from ..test_trainer_equals_server import assert_equal_in_every_batch
from ..trainers import gradients, load, made_up, rescored, sample, sampled

# As published, but for the hidden size and the numbers of heads and experts.
WIDE = {
    "hidden_size": 256,
    "num_attention_heads": 16,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_sinkhorn_iters": 20,
    "round_kv_cache": True,
}


@pytest.mark.parametrize(
    ("dtype", "rounds"),
    [("bfloat16", True), pytest.param("float32", False, marks=pytest.mark.slow)],
)
def test_the_trainer_has_the_samplers_bits_before_and_after_an_update(checkpoint, dtype, rounds):
    folder = checkpoint("v4", round_kv_cache=rounds)
    model = load(folder, getattr(torch, dtype))
    with small_engine(folder, dtype=dtype) as engine:
        with patch_model(model) as patch:
            assert patch.fingerprint == engine.fingerprint
            before = assert_equal_in_every_batch(engine, model, lengths=(1, 21, 90))
            rescored(model.train(), before).mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.05).step()
            assert not same_bits(rescored(model, before, temperature=0.7), sampled(before))

            engine.update_weights_from_tensor(model.state_dict())
            after = sample(engine, lengths=(70,))
            assert_same_bits(rescored(model, after), sampled(after))
        assert not same_bits(rescored(model.to(torch.float32), after), sampled(after))


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_the_bits_hold_at_the_published_sizes_past_the_top_k(tmp_path, device):
    folder = write_checkpoint(tmp_path, CONFIGS["v4"] | WIDE | {"max_position_embeddings": 4096})
    model = load(folder, torch.bfloat16, device)
    flags = {"max_total_tokens": 8192, "context_length": 4096, "chunked_prefill_size": 1024}
    with small_engine(folder, device=device, **flags) as engine:
        rollouts = sample(engine, lengths=(5, 300, 2200))
    patch_model(model, context_length=4096)
    assert_same_bits(rescored(model.train(), rollouts, "packed"), sampled(rollouts))
    first, second = (trained(gradients(model, rollouts[:2])) for _ in range(2))
    for name, grad in first.items():
        assert grad.isfinite().all(), name
        assert_same_bits(second[name], grad)


def reference_gradients(folder, rollouts):
    """In float64. transformers groups tokens by their columns, so the padding is on the right."""
    model = load(folder, torch.float64).double().train()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.float())
    found = trained(gradients(model, rollouts, "right"))
    return {name: grad.float() for name, grad in found.items() if "indexer" not in name}


def test_gradients_are_close_to_the_unpatched_models(checkpoint, device, monkeypatch):
    monkeypatch.setattr(sparse, "SLAB", 2**15)  # several slabs, which cut across sequences
    rollouts = made_up(20, 2, 75, 64, 33)
    expected = reference_gradients(checkpoint("v4"), rollouts)
    model = load(checkpoint("v4"), device=device).train()
    patch_model(model)
    for style in ("left", "packed"):
        found = {name: x.cpu() for name, x in trained(gradients(model, rollouts, style)).items()}
        assert worst_error(found, expected)[0] < 1e-4


@pytest.mark.parametrize(
    ("change", "least", "most"), [({"index_topk": 75}, 0.2, 9), ({"round_kv_cache": True}, 0.01, 2)]
)
def test_other_keys_give_other_gradients(checkpoint, change, least, most):
    rollouts = made_up(75)
    model = load(checkpoint("v4", **change))
    patch_model(model)
    found = trained(gradients(model, rollouts))
    assert least < worst_error(found, reference_gradients(checkpoint("v4"), rollouts))[0] < most


@pytest.mark.parametrize("lengths", [(9, 60), (3,)], ids=["entries", "no entry"])
def test_bfloat16_gradients_repeat_with_checkpointing_or_without(checkpoint, lengths):
    model = load(checkpoint("v4"), torch.bfloat16).train()
    patch_model(model)
    assert_checkpointing_keeps_the_gradients(model, made_up(*lengths), output_router_logits=True)


@pytest.mark.slow
def test_memory_is_linear_in_the_length(checkpoint, monkeypatch):
    monkeypatch.setattr("deepseek_det_kernels.cpu.compressed.attention.SLAB", 2**18)
    monkeypatch.setattr("deepseek_det_kernels.cpu.compressed.attention.MOST_LISTED", 2**14)
    monkeypatch.setattr(sparse, "SLAB", 2**18)
    model = load(checkpoint("v4"))
    patch_model(model)
    assert max(memory_growth(model)) < 4.5


def test_generate_needs_whole_sequences(checkpoint):
    model = load(checkpoint("v4"))
    patch_model(model)
    ids = torch.tensor([random_prompt(14)])
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    assert model(ids).past_key_values is None
    with pytest.raises(ValueError, match="no cache; .* use_cache=False"):
        model.generate(ids, **options)
    whole = model.generate(ids, **options, use_cache=False)
    assert torch.equal(model(whole).logits[0, -3:-1].argmax(1), whole[0, -2:])
