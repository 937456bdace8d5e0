"""DeepSeek-V4: its published forms and sizes, and its cache's rounding."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from deepseek_det.cache.pool import pool_bytes
from deepseek_det.errors import RequestError, StartupError
from deepseek_det.models.families import build_decoder, parse_config, random_source, read_config
from deepseek_det.models.synthetic import CONFIGS
from deepseek_det.weights.table import WeightTable
from deepseek_det_kernels.compressed_format import E2M1, E4M3
from deepseek_det_kernels.cpu.minifloats import decode, encode

from ..helpers import random_prompt, scored_output, small_engine
from .driver import load, logits
from .reference import reference_logits, reference_model
from .test_closeness import errors_by_token
from .v4_reference import FP4_GRID, FP8_GRID, on_grid, rounded_for_the_indexer, rounded_key
from .v4_shapes import FLASH, PRO

META = torch.device("meta")
PROMPT = random_prompt(60)


def log_prob_error(folder, prompt, device="cpu", cuts=()):
    found = logits(load(folder, device), prompt, cuts).log_softmax(1)
    return (found - reference_logits(folder, prompt).log_softmax(1)).abs().max()


def test_log_probs_are_within_1e_3_with_the_published_window_and_groups(checkpoint, device):
    sizes = {"sliding_window": 128, "compress_rates": None, "hc_sinkhorn_iters": 20}
    folder = checkpoint("v4", index_topk=32, **sizes)
    assert log_prob_error(folder, random_prompt(700), device, cuts=[130, 383, 384, 699]) < 1e-3


@pytest.mark.parametrize(
    "changes",
    [
        {"compress_ratios": [128, 128, 4], "scoring_func": "sigmoid", "rope_scaling": None},
        {"quantization_config": FLASH["quantization_config"], "expert_dtype": "fp8"},
    ],
    ids=["pro's order", "base"],
)
def test_each_option_means_what_it_does_in_transformers(checkpoint, changes):
    assert log_prob_error(checkpoint("v4", **changes), PROMPT) < 1e-3


@pytest.mark.parametrize(("kind", "grid"), [(E4M3, FP8_GRID), (E2M1, FP4_GRID)], ids=["fp8", "fp4"])
def test_values_round_to_the_nearest_code_and_ties_to_the_even_one(kind, grid):
    middles = (grid[1:] + grid[:-1]) / 2
    points = torch.cat([grid, middles, middles * 1.0001, middles * 0.9999]).float()
    edges = torch.stack([points, -points, torch.full_like(points, kind.largest)], 1) / 8
    spread = torch.randn(50, 150) * torch.logspace(-7, 4, 50)[:, None]
    for x in (edges, spread, torch.zeros(1, 5)):
        found = decode(*encode(x, kind), kind, torch.float32)
        assert torch.equal(found, on_grid(x, grid, kind.run, kind.least_peak))


def test_the_rounded_cache_is_transformers_with_deepseeks_rounding_added(checkpoint, monkeypatch):
    """A value at the edge of two codes may fall on either side, so the median token is judged."""
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

    def attention(module, query, key, value, *args, plain=modeling.eager_attention_forward, **more):
        key = rounded_key(key, 12)
        return plain(module, query, key, key, *args, **more)

    def score(self, q, keys, hidden, plain=modeling.DeepseekV4IndexerScorer.forward):
        return plain(self, rounded_for_the_indexer(q), rounded_for_the_indexer(keys), hidden)

    folder = checkpoint("v4-fp4")
    found = logits(load(folder), PROMPT)
    assert errors_by_token(found, reference_logits(folder, PROMPT)).median() > 2e-3
    monkeypatch.setattr(modeling, "eager_attention_forward", attention)
    monkeypatch.setattr(modeling.DeepseekV4IndexerScorer, "forward", score)
    assert errors_by_token(found, reference_logits(folder, PROMPT)).median() < 1e-4


def test_transformers_own_names_and_stacks_load_to_the_same_bits(checkpoint, tmp_path):
    reference_model(checkpoint("v4")).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert torch.equal(logits(load(tmp_path), PROMPT), logits(load(checkpoint("v4")), PROMPT))


@pytest.mark.parametrize("key", ["rope_theta", "compress_rope_theta"])
def test_an_override_of_a_theta_wins_in_the_config_that_transformers_saves(tmp_path, key):
    from transformers import DeepseekV4Config

    DeepseekV4Config.from_dict(copy.deepcopy(CONFIGS["v4"])).save_pretrained(tmp_path)
    found = read_config(tmp_path, {key: 5e4})
    assert found == parse_config(CONFIGS["v4"] | {key: 5e4}) != read_config(tmp_path)


@pytest.mark.parametrize("expert_dtype", ["fp4", "fp8"])
def test_quantized_stacks_load_to_the_same_bits(checkpoint, tmp_path, expert_dtype):
    folder = checkpoint("v4-fp4", num_hidden_layers=1, expert_dtype=expert_dtype)
    tensors = load_file(folder / "model.safetensors")
    for stack, parts in {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.items():
        for kind, suffix in {"weight": "", "scale": "_scale_inv"}.items():
            names = [f"layers.0.ffn.experts.{n}.{part}.{kind}" for n in range(6) for part in parts]
            dtype = tensors[names[0]].dtype
            rows = torch.cat([tensors.pop(name).view(torch.uint8) for name in names])
            name = f"model.layers.0.mlp.experts.{stack}{suffix}"
            tensors[name] = rows.unflatten(0, (6, -1)).view(dtype)
    shutil.copy(folder / "config.json", tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    assert torch.equal(logits(load(tmp_path), PROMPT[:9]), logits(load(folder), PROMPT[:9]))


def edited(source, target, tensors=(), **config):
    shutil.copytree(source, target, dirs_exist_ok=True)
    save_file(load_file(source / "model.safetensors") | dict(tensors), target / "model.safetensors")
    values = json.loads((source / "config.json").read_text()) | config
    (target / "config.json").write_text(json.dumps(values))
    return target


def test_an_expert_that_is_listed_twice_counts_twice(checkpoint, tmp_path, device):
    """A new model of transformers lists expert 0 alone."""
    table = {"layers.0.ffn.gate.tid2eid": torch.randint(2, (520, 3))}
    assert log_prob_error(edited(checkpoint("v4"), tmp_path, table), PROMPT, device) < 1e-3


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"layers.0.ffn.gate.tid2eid": torch.full((520, 3), 6)}, {}, "not one of the 6"),
        ({}, {"expert_dtype": "fp8"}, "unsupported type I8; set expert_dtype"),
        ({}, {"quantization_config": None}, "unsupported type I8; .* need quantization_config"),
        ({"lm_head.weight": torch.zeros(1)}, {}, "are both head.weight"),
        ({"layers.1.attn.wkv.scale": torch.ones(2, 2)}, {}, r"has shape \(2, 2\)"),
    ],
)
def test_a_bad_checkpoint_is_refused(checkpoint, tmp_path, tensors, config, message):
    with pytest.raises(StartupError, match=message):
        load(edited(checkpoint("v4-fp4"), tmp_path, tensors, **config))


def test_v4_drafts_only_with_an_mtp_layer_that_is_there(checkpoint, tmp_path):
    folder = checkpoint("v4")
    claimed = edited(folder, tmp_path, num_nextn_predict_layers=1)
    with pytest.raises(StartupError, match="needs the MTP layer: tensor mtp.0"):
        small_engine(claimed, speculative_algorithm="EAGLE")
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(folder)}
    with pytest.raises(StartupError, match="V4 cannot be a draft model"):
        small_engine(checkpoint("llama"), **flags)


@pytest.mark.parametrize("name", ["v4", "v4-fp4"])
def test_an_update_from_tensors_or_from_disk_gives_those_weights_bits(checkpoint, tmp_path, name):
    def answer(engine):
        params = {"max_new_tokens": 2}
        found = engine.generate(input_ids=PROMPT[:30], sampling_params=params, return_logprob=True)
        return scored_output(found)

    folder = checkpoint(name)
    tensors = load_file(folder / "model.safetensors")
    flipped = {
        key: x.view(torch.uint8).flip(0).view(x.dtype) for key, x in tensors.items() if x.dim() == 2
    }
    other = edited(folder, tmp_path, flipped)
    if name == "v4":  # as a trainer has them
        tensors = reference_model(folder).state_dict()
    with small_engine(folder) as engine:
        expected = answer(engine)
        engine.update_weights_from_disk(str(other))
        assert answer(engine) != expected
        with pytest.raises(RequestError, match="tid2eid has the unsupported type F32"):
            engine.update_weights_from_tensor([("layers.0.ffn.gate.tid2eid", torch.zeros(520, 3))])
        engine.update_weights_from_tensor(list(tensors.items()))
        assert answer(engine) == expected


def laid_out(values):
    config = parse_config(values)
    table = WeightTable(torch.bfloat16, META)
    table.stays_fp8 = random_source(META, config).is_fp8
    return build_decoder(config, table), table


def test_the_tensors_have_the_published_names_and_shapes():
    _, table = laid_out(FLASH | {"num_hidden_layers": 4})
    published = {
        "hc_head_fn": (4, 16384),
        "layers.0.hc_ffn_fn": (24, 16384),
        "layers.2.ffn.gate.tid2eid": (129280, 6),
        "layers.3.ffn.gate.bias": (256,),
        "layers.0.attn.wo_a.weight": (8192, 4096),
        "layers.2.attn.compressor.ape": (4, 1024),
        "layers.3.attn.compressor.ape": (128, 512),
        "layers.2.attn.indexer.compressor.wgate.weight": (256, 4096),
        "layers.2.attn.indexer.wq_b.weight": (8192, 1024),
        "layers.1.ffn.experts.255.w2.weight": (4096, 1024),
        "layers.1.ffn.experts.255.w2.scale": (4096, 64),
        "layers.1.ffn.shared_experts.w2.weight": (4096, 2048),
    }
    assert {name: table.placements[name][0].piece.shape for name in published} == published


@pytest.mark.parametrize(("values", "share"), [(FLASH, 13.7), (PRO, 9.5)], ids=["flash", "pro"])
def test_a_token_takes_the_share_of_v32s_cache_that_deepseek_reports(values, share):
    decoder, _ = laid_out(values | {"n_routed_experts": 6})
    specs = [layer.cache_spec(torch.bfloat16) for layer in decoder.layers]
    entries = sum(spec.slot_bytes for spec in specs)
    assert 61 * (656 + 132) / entries == pytest.approx(share, rel=0.01)
    further = (pool_bytes(specs, 2**23, 64) - pool_bytes(specs, 2**22, 64)) / 2**22
    assert entries < further < 1.3 * entries  # with the points to resume from
