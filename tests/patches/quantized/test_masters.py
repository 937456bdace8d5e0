"""A trainer that quantizes its masters has the bits of an engine that serves the checkpoint."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from deepseek_det import StartupError
from deepseek_det.engine import startup
from deepseek_det.models.synthetic import CONFIGS
from deepseek_det.weights import table
from deepseek_det_kernels.weight_formats import Mxfp4Weight
from deepseek_det_patches import dequantize_checkpoint, merged_weights, patch_model
from deepseek_det_patches.trainer import numerics
from deepseek_det_patches.trainer.backward import experts, ops
from deepseek_det_patches.trainer.quantized.rounding import from_fp8, to_fp8, to_mxfp4
from deepseek_det_patches.trainer.shared_buckets import BucketReader, BucketWriter
from deepseek_det_patches.trainer.updates import buckets
from tests.distributed.fp8_ops import mimic_fp8
from tests.helpers import assert_same_bits, relative_error, same_bits, small_engine

from ..trainers import gradients, load, made_up, rescored, sample, sampled

FP8 = CONFIGS["v3-fp8"]["quantization_config"]
FP8_BY_32 = FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
MODELS = {
    # As in DeepSeek's own checkpoints, kv_a_proj_with_mqa has 576 rows.
    "v3": ("v3-fp8", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
    "gpt-oss": ("gpt-oss-mxfp4", {}),
    "v4": ("v4-fp4", {}),
    "v41": ("v41-fp4", {"num_hidden_layers": 7}),
    "v32": ("v32-fp8", {}),
    "qwen3-moe": ("qwen3-moe", {"quantization_config": FP8}),
    "blocks-of-32": ("llama", {"hidden_size": 384, "quantization_config": FP8_BY_32}),
    "whole-blocks": (
        "v3-fp8",
        {"hidden_size": 256, "moe_intermediate_size": 128, "n_shared_experts": 2},
    ),
}


def round_scales(file):
    """Make the random scales powers of two, as `ue8m0` promises and a GPU requires."""
    tensors = {
        name: x.log2().round().exp2() if name.endswith("_scale_inv") else x.clone()
        for name, x in load_file(file).items()
    }
    save_file(tensors, file, {"format": "pt"})


@pytest.fixture
def folders(checkpoint, tmp_path):
    """folders("v3"): a quantized checkpoint, and its masters."""

    def make(name):
        base, changes = MODELS[name]
        published = checkpoint(base, **{"num_hidden_layers": 2} | changes)
        if changes.get("quantization_config") == FP8_BY_32:
            round_scales(published / "model.safetensors")
        return published, dequantize_checkpoint(published, tmp_path / "masters")

    return make


def assert_no_gap_before_and_after_a_step(published, masters, device):
    model = load(masters, torch.bfloat16, device).train()
    patch = patch_model(model, quantize_like=published)
    with patch, small_engine(published, device, disable_cuda_graph=True) as engine:
        before = sample(engine, lengths=(3, 140))
        found = rescored(model, before, "packed")
        assert_same_bits(found, sampled(before))
        found.mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.3).step()
        assert not same_bits(rescored(model, before), sampled(before))

        for bucket in buckets(merged_weights(model), 2**14):
            engine.update_weights_from_tensor(bucket, partial=True)
        after = sample(engine, lengths=(3, 140))
        assert_same_bits(rescored(model, after, "left"), sampled(after))
        fingerprints = patch.fingerprint, engine.fingerprint
    with patch_model(model):
        assert not same_bits(rescored(model, after), sampled(after))
    return fingerprints


@pytest.mark.parametrize(
    "name",
    [
        "v3",
        "gpt-oss",
        *(pytest.param(name, marks=pytest.mark.slow) for name in list(MODELS)[2:]),
    ],
)
def test_the_trainer_has_the_bits_of_the_served_checkpoint(folders, name, device):
    trainers, engines = assert_no_gap_before_and_after_a_step(*folders(name), device)
    assert trainers == engines


@pytest.mark.parametrize(
    "name",
    [
        "whole-blocks",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("v4", "v41", "blocks-of-32")),
    ],
)
def test_the_trainer_quantizes_activations_where_the_server_does(folders, name, monkeypatch):
    mimic_fp8(monkeypatch)
    monkeypatch.setattr(table, "STACK_SLAB", 3 * 2**15)  # so that a stack is filled in parts
    monkeypatch.setattr(numerics, "keeps_fp8", lambda *_: True)
    for module in (ops, experts):
        monkeypatch.setattr(module, "pick_ops", startup.pick_ops)
    assert_no_gap_before_and_after_a_step(*folders(name), "cpu")


@pytest.mark.parametrize("name", ["v3", "gpt-oss"])
def test_the_masters_round_back_to_the_checkpoints_bytes(folders, name):
    published, masters = folders(name)
    model = load(masters)
    patch_model(model, dtype=torch.bfloat16, quantize_like=published)
    stored = load_file(published / "model.safetensors")
    sent = dict(merged_weights(model))
    quantized = [key for key in sent.keys() & stored.keys() if sent[key].dtype == stored[key].dtype]
    assert sum(sent[key].itemsize == 1 for key in quantized) >= 8
    for key in quantized:
        assert torch.equal(sent[key].view(torch.uint8), stored[key].view(torch.uint8)), key


@pytest.mark.parametrize("name", ["v3", "gpt-oss", pytest.param("v4", marks=pytest.mark.slow)])
def test_masters_that_are_quantized_into_buckets_have_the_same_bytes(folders, name):
    published, masters = folders(name)
    model = load(masters, torch.bfloat16)
    patch_model(model, quantize_like=published)
    reader = BucketReader(model.device)
    received = {}

    def send(bucket):
        return lambda: received.update((key, x.clone()) for key, x in reader.read(bucket))

    writer = BucketWriter(model.device, 2**16, send)
    for key, tensor in merged_weights(model, writer.allocate):
        assert tensor.is_shared() or tensor.itemsize > 1
        writer.write(key, tensor)
    writer.finish()
    expected = dict(merged_weights(model))
    assert received.keys() == expected.keys()
    for key, tensor in expected.items():
        assert received[key].dtype == tensor.dtype
        assert torch.equal(received[key].view(torch.uint8), tensor.view(torch.uint8)), key


@pytest.mark.parametrize("name", ["v3", "gpt-oss"])
def test_a_masters_gradient_is_that_of_its_quantized_weight(folders, name):
    published, masters = folders(name)
    stock = load(masters)
    model = load(masters)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if "experts" in key and weight.dim() == 3:
                weight.mul_(1.02)  # too little to change a code
    patch_model(model, quantize_like=published)
    rollouts = made_up(9, 14)
    expected = gradients(stock, rollouts)
    for key, found in gradients(model, rollouts).items():
        assert relative_error(found, expected[key]) < 0.02, key


def test_weights_that_outgrow_their_scales_round_to_the_nearest_value():
    matrix = torch.randn(130, 160, generator=torch.Generator().manual_seed(0))
    values, scales = to_fp8(matrix, torch.tensor([[1e-5, 0.0], [0.1, 3e-3]]), 128)
    errors = (from_fp8(values, scales, 128) - matrix).abs()
    assert (errors <= matrix.abs() / 16 + 1e-4).all()
    assert scales[1, 0] == 0.1

    rounded = Mxfp4Weight(*to_mxfp4(matrix, torch.full((130, 5), 100, dtype=torch.uint8)))
    steps = 2.0 ** (rounded.scales.repeat_interleave(32, 1) - 127.0)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    least = (matrix.abs()[..., None] - levels * steps[..., None]).abs().amin(2)
    assert torch.equal((rounded.dequantized(torch.float32) - matrix).abs(), least)
    largest = (matrix / steps).abs().unflatten(1, (5, 32)).amax(2)
    assert ((largest >= 3.5) & (largest < 7)).all()


def test_a_checkpoint_that_does_not_fit_is_refused(checkpoint, tmp_path):
    model = load(checkpoint("v3"))
    with pytest.raises(StartupError, match="is not quantized"):
        patch_model(model, quantize_like=checkpoint("v3"))
    with pytest.raises(StartupError, match="another model: its lm_head.weight"):
        patch_model(model, quantize_like=checkpoint("v3-fp8"))
    (tmp_path / "notes").touch()
    with pytest.raises(StartupError, match="is not empty"):
        dequantize_checkpoint(checkpoint("v3-fp8"), tmp_path)
