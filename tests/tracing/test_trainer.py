"""`locate` between an engine and a transformers model, patched or not."""

from xml.etree import ElementTree

import pytest
import torch

from deepseek_det import locate
from deepseek_det.engine import startup
from deepseek_det.tracing.report import steepest
from deepseek_det_patches import (
    dequantize_checkpoint,
    patch_model,
    require_zero_gap,
    sequence_logprobs,
)
from deepseek_det_patches.trainer import numerics
from deepseek_det_patches.trainer.backward import experts, ops
from tests.distributed.fp8_ops import mimic_fp8
from tests.engine.updates.versions import tensors_of
from tests.helpers import random_prompt, small_engine
from tests.patches.trainers import FAMILIES, load

PROMPT = random_prompt(40)
SMALL = {"max_total_tokens": 256, "max_running_requests": 2, "disable_cuda_graph": True}


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


QUANTIZED = ["v3-fp8", "v32-fp8", "gpt-oss-mxfp4"]


@pytest.mark.parametrize("family", ["v32", *map(slow, FAMILIES + QUANTIZED)])
def test_a_patched_model_has_every_operation_and_digest_of_the_engine(
    checkpoint, device, family, tmp_path
):
    served = checkpoint(family)
    is_quantized = family in QUANTIZED
    masters = dequantize_checkpoint(served, tmp_path) if is_quantized else served
    model = load(masters, device=device)  # float32, and rounded on each pass
    with small_engine(served, device, **SMALL) as engine:
        quantize_like = served if is_quantized else None
        patch = patch_model(model, dtype=torch.bfloat16, quantize_like=quantize_like)
        side = patch.side(model)
        trace = engine.trace(PROMPT, [3, 39])
        assert side.trace(PROMPT, [3, 39]) == trace
        names = sorted({name for operation in trace.operations for name in operation.weights})
        assert side.weight_digests(names) == engine.weight_digests(names) != {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changed", "published"),
    [
        ("v4-fp4", "layers.1.self_attn.compressor.kv_proj", "layers.1.attn.compressor.wkv"),
        ("v41-fp4", "layers.3.engram.wkv", "layers.3.engram.wkv"),
        ("v41-fp4", "layers.6.attn.wo_b", "layers.6.attn.wo_b"),  # in the server's cone
    ],
)
def test_a_patched_v4_equals_the_engine_until_a_weight_is_changed(
    checkpoint, tmp_path, family, changed, published
):
    served = checkpoint(family)
    model = load(dequantize_checkpoint(served, tmp_path), torch.bfloat16)
    side = patch_model(model, quantize_like=served).side(model)
    with small_engine(served, **SMALL) as engine:
        names = sorted({name for item in engine.trace(PROMPT).operations for name in item.weights})
        assert side.weight_digests(names) == engine.weight_digests(names) != {}
        assert locate(engine, model, PROMPT).first is None
        with torch.no_grad():
            model.model.get_submodule(changed).weight.mul_(1.5)
        assert published in str(locate(engine, model, PROMPT))


@pytest.mark.slow
def test_a_trainer_that_keeps_fp8_has_the_engines_operations_and_digests(
    checkpoint, tmp_path, monkeypatch
):
    mimic_fp8(monkeypatch)
    monkeypatch.setattr(numerics, "keeps_fp8", lambda *_: True)
    for module in (ops, experts):
        monkeypatch.setattr(module, "pick_ops", startup.pick_ops)
    served = checkpoint("v3-fp8", hidden_size=256, moe_intermediate_size=128, n_shared_experts=2)
    model = load(dequantize_checkpoint(served, tmp_path), torch.bfloat16)
    side = patch_model(model, quantize_like=served).side(model)
    with small_engine(served, **SMALL) as engine:
        operations = engine.trace(PROMPT).operations
        assert side.trace(PROMPT).operations == operations
        names = sorted({name for operation in operations for name in operation.weights})
        assert side.weight_digests(names) == engine.weight_digests(names)


@pytest.fixture(scope="module")
def engine(checkpoint):
    with small_engine(checkpoint("v3"), dtype="float32", **SMALL) as engine:
        yield engine


def test_a_gap_is_explained_by_its_operation_and_its_weight(checkpoint, engine):
    model = load(checkpoint("v3"))
    patch_model(model)
    input_ids = torch.tensor([[0, 0, *PROMPT], [5, 6, *PROMPT]])
    padding = input_ids != 0
    sampled = sequence_logprobs(model, input_ids, padding, last=4).detach()
    sides = {"engine": engine, "model": model, "input_ids": input_ids, "attention_mask": padding}
    with pytest.raises(RuntimeError, match=r"(?s)Nothing differs in .* 40 tokens.*temperatures"):
        require_zero_gap(sampled, sampled * 2, **sides)

    with torch.no_grad():
        model.model.layers[1].mlp.experts.down_proj[5] *= 1.01
    trained = sequence_logprobs(model, input_ids, padding, last=4)
    found = r"model.layers.1.mlp.experts: down\n.*\nIts weights differ: \S+5.down_proj.weight.$"
    with pytest.raises(RuntimeError, match=found):
        require_zero_gap(sampled, trained, **sides)
    trained.sum().backward()  # the trace has left the trainer's graph alone

    with pytest.raises(RuntimeError, match="log-probs differ.*could not be located: input_ids"):
        require_zero_gap(sampled, trained, **sides | {"input_ids": input_ids + 999})
    with pytest.raises(ValueError, match="all of engine, model and input_ids"):
        require_zero_gap(sampled, trained, engine=engine)


def test_against_an_unpatched_model_a_fault_stands_out_from_rounding(checkpoint, engine):
    model = load(checkpoint("v3"))
    found = locate(engine, model, torch.tensor(PROMPT))
    stages = ["embedding", "layer 0", "layer 1", "layer 2", "logits"]
    assert [item.stage for item in found.growth] == stages
    assert 0 < max(item.largest for item in found.growth) < 1e-5
    assert "cannot be compared" in str(found) and "rounding may differ" in str(found)

    model.model.layers[1].self_attn.scaling *= 1.2
    found = locate(engine, model, PROMPT)
    assert found.growth[1].largest < 1e-5 and found.growth[2].median > 1e-3
    assert steepest(found.growth).stage == "layer 1" and "grows most in: layer 1" in str(found)

    hostile = '<script>&\x00"</text>'
    svg = ElementTree.fromstring(found.plot([hostile, "b"]))
    tags = {element.tag.rpartition("}")[2] for element in svg.iter()}
    assert tags == {"svg", "title", "rect", "text", "path", "polyline", "circle"}
    assert any("A: <script>&" in text for text in svg.itertext())

    with torch.no_grad():
        model.model.layers[2].input_layernorm.weight[0] = torch.nan
    found = locate(engine, model, PROMPT)
    assert "grows most in: layer 2" in str(found) and "nan" not in found.plot()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["v32", "v4", "gpt-oss", "qwen3"])
def test_each_familys_layers_are_paired_with_transformers_own(checkpoint, family):
    with small_engine(checkpoint(family), dtype="float32", **SMALL) as engine:
        growth = locate(engine, load(checkpoint(family)), PROMPT).growth
    assert len(growth) == 5 and max(item.median for item in growth) < 1e-4


def test_an_update_from_memory_has_a_digest_unless_its_memory_is_released(checkpoint):
    def digest():
        return engine._run(engine._client.weights.digest())

    tensors = tensors_of(checkpoint("llama"))
    with small_engine(checkpoint("llama"), **SMALL) as engine:
        engine.update_weights_from_tensor(tensors)
        engine.release_memory_occupation(["weights"])
        assert digest() == "unknown"
        engine.resume_memory_occupation()
        digests = [digest()]
        for factor in (2, 1):
            norm = {"model.norm.weight": tensors["model.norm.weight"] * factor}
            engine.update_weights_from_tensor(norm, partial=True)
            digests.append(digest())
    assert digests[0].startswith("memory-sha256:") and digests[0] == digests[2] != digests[1]
