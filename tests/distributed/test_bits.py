"""An answer is the same at every tensor-parallel size. The ranks are real processes."""

import functools
import json

import pytest
import torch

from deepseek_det import RequestError
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.distributed.connections.rendezvous import Rendezvous
from deepseek_det.distributed.group import Group
from deepseek_det.distributed.parallel import Parallel, Shard
from deepseek_det.engine.startup import build_core, make_plan
from deepseek_det.models.families import build_decoder, parse_config
from deepseek_det.models.synthetic import CONFIGS
from deepseek_det.weights.table import WeightTable
from tests.engine.updates.versions import other_checkpoint, tensors_of
from tests.helpers import make_request, small_engine

from .workload import PROMPTS, ask, bits, under_pressure, unsharded

QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "torch_dtype": "bfloat16",
}

reference = functools.cache(unsharded)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        slow("v32", 2),
        slow("v3-fp8", 2),
        *(slow(name, 4) for name in ("v2", "v3", "v3-fp8", "qwen3-moe", "v4", "v4-fp4")),
        slow("v4-fp4", 2),
        slow("v41", 4),
        slow("v41-fp4", 2),
        *(
            slow(name, 4)
            for name in ("v2-lite", "llama", "qwen2", "qwen3", "gpt-oss", "gpt-oss-mxfp4")
        ),
    ],
)
def test_every_size_gives_one_ranks_bits(name, size, checkpoint):
    assert under_pressure(checkpoint(name), size) == reference(checkpoint(name))


@pytest.mark.slow
def test_tied_embeddings_in_float32_too(checkpoint):
    folder = checkpoint("qwen2", tie_word_embeddings=True)
    assert under_pressure(folder, 2, dtype="float32") == unsharded(folder, dtype="float32")


@pytest.mark.slow
def test_normal_mode_runs_sharded_but_its_bits_move(checkpoint):
    flags = {"enable_deterministic_inference": False, "dtype": "float32"}
    with (
        small_engine(checkpoint("v3"), **flags) as one,
        small_engine(checkpoint("v3"), tp_size=2, **flags) as two,
    ):
        whole = ask(one, 4)
        sharded = ask(two, 4)
    assert bits(whole) != bits(sharded)
    for first, second in zip(whole, sharded, strict=True):
        first, second = (
            [entry[0] for entry in x["meta_info"]["output_token_logprobs"]] for x in (first, second)
        )
        assert first == pytest.approx(second, abs=1e-3)


def test_a_group_of_one_gathers_without_changing_a_bit(checkpoint, device):
    """On a GPU this is NCCL inside CUDA graphs, as far as one card can show it."""
    args = ServerArgs(
        str(checkpoint("v3")),
        device=device,
        enable_deterministic_inference=True,
        max_total_tokens=16384,
        max_running_requests=32,
        chunked_prefill_size=2048,
        mem_fraction_static=0.99,
    )
    plan = make_plan(args)
    found = []
    for parallel in (Parallel(), Group(Rendezvous.host(plan.args), plan.device)):
        core, _ = build_core(plan, parallel)
        try:
            assert (core.pipeline.runner.graphs is not None) == (device == "cuda")
            events = core.step([make_request(1, PROMPTS[0], 4, return_logprob=True)])
            while core.busy:
                events += core.step([])
            found.append(events)
            assert parallel.broadcast(torch.arange(3.0)).tolist() == [0, 1, 2]
        finally:
            core.close()
    assert found[0] == found[1] and len(found[0][-1].output_logprobs) == 4


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_two_layers_of_qwen3_30b_on_four_ranks(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B_A3B))
    flags = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "json_model_override_args": '{"num_hidden_layers": 2}',
    }
    assert under_pressure(tmp_path, 4, **flags) == unsharded(tmp_path, **flags)


@pytest.mark.parametrize("name", ["v3-fp8", "qwen3-moe"])
def test_a_rank_holds_only_its_shard(name):
    def elements(shard):
        table = WeightTable(
            torch.bfloat16, torch.device("meta"), shard, lambda name: "_proj" in name
        )
        build_decoder(parse_config(CONFIGS[name]), table)
        return {
            name: sum(item.target.shape.numel() for item in items)
            for name, items in table.placements.items()
        }

    whole = elements(Shard())
    share = elements(Shard(3, 4))
    copied = ("norm", "q_a_proj", "kv_a_proj", "mlp.gate.")
    for tensor, count in whole.items():
        assert share[tensor] == (count if any(part in tensor for part in copied) else count // 4), (
            tensor
        )


@pytest.mark.slow
def test_updates_and_lent_memory_reach_every_rank(checkpoint, tmp_path, monkeypatch):
    old = checkpoint("v3-fp8")
    new = other_checkpoint(old, tmp_path / "new")
    old_bits = unsharded(old, tokens=2)[1]
    new_bits = unsharded(new, tokens=2)[1]
    tensors = tensors_of(new)
    with small_engine(old, tp_size=2) as engine:
        with pytest.raises(RequestError, match="has shape"):
            engine.update_weights_from_tensor(tensors | {"model.norm.weight": torch.ones(3)})
        with pytest.raises(RequestError, match="weight_version must be a string"):
            engine.update_weights_from_tensor(tensors, weight_version=object())
        with pytest.raises(RequestError, match="is missing"):
            engine.update_weights_from_disk(tmp_path)
        assert bits(ask(engine, 2)) == old_bits != new_bits

        engine.release_memory_occupation()
        engine.pause_generation()
        for experts in (True, False):  # column-major, as a trainer's tensors may be
            bucket = {
                name: x.t().contiguous().t()
                for name, x in tensors.items()
                if ("experts" in name) == experts
            }
            engine.update_weights_from_tensor(bucket)
        engine.continue_generation()
        engine.resume_memory_occupation()
        assert bits(ask(engine, 2)) == new_bits

        monkeypatch.chdir(old.parent)
        engine.update_weights_from_disk(old.name)
        assert bits(ask(engine, 2)) == old_bits
