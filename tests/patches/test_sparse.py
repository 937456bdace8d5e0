"""The trainer patch on DeepSeek-V3.2 and the GLM models. Lengths go well past `index_topk`."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file

from deepseek_det.models.synthetic import CONFIGS, write_checkpoint
from deepseek_det_patches import patch_model
from deepseek_det_patches.trainer.backward import sparse
from tests.helpers import assert_same_bits, random_prompt, same_bits, small_engine
from tests.models.reference import with_glm_latent_norms

from .test_gradients import memory_growth, worst_error
from .test_trainer_equals_server import assert_equal_in_every_batch
from .trainers import batched, gradients, load, made_up, rescored, sample, sampled

GLM = {
    "rope_scaling": None,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 0.01,  # large enough to show which norms use it
    "mlp_layer_types": ["dense", "dense", "sparse"],
}
MODELS = {
    "v32": CONFIGS["v32"],
    "glm-5": CONFIGS["v32"]
    | GLM
    | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"},
    "glm-4.7-flash": CONFIGS["v3"]
    | GLM
    | {"architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite"},
}
MODELS["glm-5.2"] = MODELS["glm-5"] | {"index_topk_pattern": "FSF"}
# As published, but for the numbers of heads and experts.
WIDE = {
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(
        lambda name: write_checkpoint(tmp_path_factory.mktemp(name), MODELS[name])
    )


def trained(found):
    return {name: grad for name, grad in found.items() if grad is not None}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "bfloat16") for name in MODELS),
        pytest.param("v32", "float32", marks=pytest.mark.slow),
        pytest.param("glm-5", "float16", marks=pytest.mark.slow),
    ],
)
def test_the_trainer_has_the_samplers_bits_before_and_after_an_update(folder, name, dtype):
    model = load(folder(name), getattr(torch, dtype))
    with small_engine(folder(name), dtype=dtype) as engine:
        with patch_model(model) as patch:
            assert patch.fingerprint == engine.fingerprint
            before = assert_equal_in_every_batch(engine, model, lengths=(1, 21, 90))
            rescored(model.train(), before).mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.05).step()
            assert not same_bits(rescored(model, before, temperature=0.7), sampled(before))

            engine.update_weights_from_tensor(model.state_dict())
            after = sample(engine, lengths=(70,))
            assert_same_bits(rescored(model, after), sampled(after))
        assert not same_bits(rescored(model, after), sampled(after))


@pytest.mark.slow
def test_a_float32_key_norm_matches_once_the_trainers_weights_are_served(tmp_path):
    """transformers rounds it as it loads, and the server does not."""
    path = write_checkpoint(tmp_path, CONFIGS["v32"]) / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if "k_norm" in name]:
        tensors[name] = tensors[name].float() * (1 + 2**-9)
    save_file(tensors, path, {"format": "pt"})
    model = load(tmp_path, torch.bfloat16)
    patch_model(model)
    with small_engine(tmp_path) as engine:
        before = sample(engine, lengths=(140,))
        engine.update_weights_from_tensor(model.state_dict())
        rollouts = sample(engine, lengths=(140,))
    assert not same_bits(rescored(model, before), sampled(before))
    assert_same_bits(rescored(model, rollouts), sampled(rollouts))


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_close_to_the_unpatched_models(folder, name, device, monkeypatch):
    if device == "cuda" and name != "v32":
        pytest.skip("the backward pass is the same torch code for all")
    monkeypatch.setattr(sparse, "SLAB", 2**15)  # several slabs, which cut across sequences
    model = with_glm_latent_norms(load(folder(name), device=device, pad_token_id=7).train())
    batches = [made_up(20, 2, 75, 64, 33), made_up(9, 3)]
    expected = [trained(gradients(model, rollouts)) for rollouts in batches]
    patch_model(model)
    for rollouts, own in zip(batches, expected, strict=True):
        for style in ("left", "packed"):
            found = trained(gradients(model, rollouts, style))
            assert worst_error(found, own)[0] < 1e-4
            assert not any("indexer" in name for name in found)


def test_gradients_over_all_keys_would_be_far(folder):
    rollouts = made_up(75)
    expected = trained(gradients(load(folder("v32")), rollouts))
    model = load(folder("v32"), index_topk=75)
    patch_model(model)
    assert worst_error(trained(gradients(model, rollouts)), expected)[0] > 0.1


def assert_checkpointing_keeps_the_gradients(model, rollouts, **options):
    expected = trained(gradients(model, rollouts, "left", **options))
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        found = trained(gradients(model, rollouts, "left"))
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same_bits(found[key], expected[key])


@pytest.mark.parametrize("name", ["v32", "glm-5.2"])
def test_bfloat16_gradients_repeat_with_checkpointing_or_without(folder, name, device):
    model = load(folder(name), torch.bfloat16, device).train()
    patch_model(model)
    assert_checkpointing_keeps_the_gradients(model, made_up(9, 60))


@pytest.mark.slow
def test_memory_is_linear_in_the_length(checkpoint, monkeypatch):
    monkeypatch.setattr("deepseek_det_kernels.cpu.indexer.SLAB", 2**18)
    model = load(checkpoint("v32", num_hidden_layers=1), attn_implementation="eager")
    assert min(memory_growth(model)) > 6
    patch_model(model)
    assert max(memory_growth(model)) < 4.5


@pytest.mark.parametrize(
    "name", ["v32", "glm-5", pytest.param("glm-4.7-flash", marks=pytest.mark.slow)]
)
def test_generate_has_the_bits_of_one_whole_pass(folder, name):
    model = load(folder(name), torch.bfloat16)
    patch_model(model)
    inputs, _ = batched([random_prompt(length) for length in (3, 22, 40)], "left")
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    out = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
    whole = model(out.sequences, mask, output_hidden_states=True)
    assert_same_bits(torch.stack(out.logits, 1), whole.logits[:, -5:-1])
    assert [state.shape[1] for state in whole.hidden_states] == [44] * 4
    beams = [
        model.generate(**inputs, **options, num_beams=2, use_cache=cached)
        for cached in (True, False)
    ]
    assert torch.equal(*beams)


def test_no_gradient_is_claimed_through_a_cache(folder):
    model = load(folder("v32"))
    patch_model(model)
    ids = torch.tensor([random_prompt(30)])
    logits = model(ids, past_key_values=model(ids).past_key_values).logits
    with pytest.raises(RuntimeError, match="past_key_values"):
        logits.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "fa3"])
def test_each_backend_matches_past_the_published_top_k(tmp_path, backend):
    if backend == "fa3":
        pytest.importorskip("sgl_kernel")
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("fa3 needs Hopper")
    folder = write_checkpoint(tmp_path, CONFIGS["v32"] | WIDE)
    model = load(folder, torch.bfloat16, "cuda")
    with small_engine(folder, "cuda", attention_backend=backend, disable_cuda_graph=True) as engine:
        assert patch_model(model, backend).fingerprint == engine.fingerprint
        rollouts = assert_equal_in_every_batch(engine, model, lengths=(3, 253, 2500))
    first, second = (trained(gradients(model.train(), rollouts)) for _ in range(2))
    for name in first:
        assert first[name].isfinite().all()
        assert_same_bits(second[name], first[name])
