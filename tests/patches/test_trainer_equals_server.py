import pytest
import torch

from deepseek_det.models.synthetic import CONFIGS, write_checkpoint
from deepseek_det_patches import batch_invariant, patch_model
from tests.helpers import assert_same_bits, same_bits, small_engine

from .trainers import FAMILIES, load, rescored, sample, sampled

CASES = [(name, "bfloat16") for name in FAMILIES] + [
    ("v2-lite", "float32"),
    ("v3", "float32"),
    ("llama", "float16"),
]


def assert_equal_in_every_batch(engine, model, **sizes):
    for temperature, styles in ((1.0, ("left", "packed")), (0.7, ("right",))):
        rollouts = sample(engine, temperature, **sizes)
        for style in styles:
            assert_same_bits(
                rescored(model.train(), rollouts, style, temperature), sampled(rollouts)
            )
    with torch.no_grad():
        alone = torch.cat(
            [rescored(model.eval(), [rollout], temperature=0.7) for rollout in rollouts]
        )
    assert_same_bits(alone, sampled(rollouts))
    return rollouts


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_the_trainer_has_the_samplers_bits_before_and_after_an_update(
    checkpoint, name, dtype, device
):
    if device == "cuda" and (name, dtype) not in (("v3", "bfloat16"), ("gpt-oss", "bfloat16")):
        pytest.skip("two families cover every kernel")
    model = load(checkpoint(name), getattr(torch, dtype), device)
    with small_engine(checkpoint(name), device, dtype=dtype, disable_cuda_graph=True) as engine:
        with patch_model(model) as patch:
            assert patch.fingerprint == engine.fingerprint
            before = assert_equal_in_every_batch(engine, model)
            rescored(model.train(), before).mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.05).step()
            assert not same_bits(rescored(model, before, temperature=0.7), sampled(before))

            engine.update_weights_from_tensor(model.state_dict())
            after = assert_equal_in_every_batch(engine, model)
        stock = rescored(model, after, temperature=0.7)
    assert not same_bits(stock, sampled(after))
    assert (stock - sampled(after)).abs().median() < (1e-4 if dtype == "float32" else 0.1)


def test_a_saved_model_is_served_with_the_same_bits(checkpoint, tmp_path):
    model = load(checkpoint("v3"), torch.bfloat16)
    patch = patch_model(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.05)
    model.save_pretrained(tmp_path)
    with small_engine(tmp_path, skip_tokenizer_init=True) as engine:
        assert engine.fingerprint == patch.fingerprint
        rollouts = sample(engine)
    assert_same_bits(rescored(model, rollouts), sampled(rollouts))


@pytest.fixture(scope="module")
def served(checkpoint):
    with small_engine(checkpoint("v2-lite")) as engine:
        yield engine, sample(engine)


def test_float32_master_weights_match_a_bfloat16_server(checkpoint, served):
    engine, rollouts = served
    model = load(checkpoint("v2-lite"))
    assert patch_model(model, dtype=torch.bfloat16).fingerprint == engine.fingerprint
    with torch.autocast("cpu"):
        found = rescored(model, rollouts)
        found.sum().backward()
    assert_same_bits(found, sampled(rollouts))
    assert all(
        value.grad.dtype == torch.float32 and value.grad.any() for value in model.parameters()
    )


def test_batch_invariant_mode_moves_neither_side(checkpoint, served):
    rollouts = served[1]
    model = load(checkpoint("v2-lite"), torch.bfloat16)
    with batch_invariant(), small_engine(checkpoint("v2-lite")) as engine, patch_model(model):
        assert_same_bits(sampled(sample(engine)), sampled(rollouts))
        found = rescored(model, rollouts)
        found.sum().backward()
    assert_same_bits(found, sampled(rollouts))


def test_the_fingerprint_tells_of_another_dtype(checkpoint, served):
    patch = patch_model(load(checkpoint("v2-lite")))
    assert patch.fingerprint != served[0].fingerprint
    assert (patch.fingerprint_parts["dtype"], patch.attention_backend) == (
        "float32",
        "torch_native",
    )


@pytest.mark.parametrize("context_length", [100, 5120])
def test_the_context_length_picks_longropes_factors(checkpoint, context_length):
    factors = {
        "short_factor": [1.0] * 12,
        "long_factor": [3.0] * 12,
        "original_max_position_embeddings": 128,
    }
    folder = checkpoint(
        "llama", rope_scaling={"rope_type": "longrope", **factors}, tie_word_embeddings=True
    )
    model = load(folder, torch.bfloat16)
    with small_engine(folder, context_length=context_length) as engine:
        assert patch_model(model, context_length=context_length).fingerprint == engine.fingerprint
        rollouts = sample(engine, lengths=(30,))
    assert_same_bits(rescored(model, rollouts), sampled(rollouts))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "fa3"])
def test_each_backend_matches_across_its_segments(tmp_path, backend):
    if backend == "fa3":
        pytest.importorskip("sgl_kernel")
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("fa3 needs Hopper")
    heads = {
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    sizes = {
        "hidden_size": 256,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_hidden_layers": 2,
    }
    folder = write_checkpoint(tmp_path, CONFIGS["v2-lite"] | heads | sizes)
    model = load(folder, torch.bfloat16, "cuda")
    with small_engine(folder, "cuda", attention_backend=backend, disable_cuda_graph=True) as engine:
        assert patch_model(model, backend).fingerprint == engine.fingerprint
        assert_equal_in_every_batch(engine, model, lengths=(3, 253, 1021, 2100))


@pytest.mark.slow
def test_a_trained_model_matches(smollm):
    model = load(smollm, torch.bfloat16)
    with small_engine(smollm, max_total_tokens=1024) as engine:
        assert patch_model(model).fingerprint == engine.fingerprint
        rollouts = sample(engine, lengths=(5, 19), new_tokens=3)
    assert_same_bits(rescored(model, rollouts, "left"), sampled(rollouts))
