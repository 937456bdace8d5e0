"""The published models shard over 8 and 16 GPUs, and `plan` says what each then holds."""

import json
import math

import pytest
import torch

from deepseek_det.config.server_args import ServerArgs
from deepseek_det.distributed.layout import Layout
from deepseek_det.errors import StartupError
from deepseek_det.models.families import build_decoder, parse_config, random_source
from deepseek_det.models.sizing import active_parameters, rank_size
from deepseek_det.models.synthetic import CONFIGS
from deepseek_det.runner.memory import slots_within
from deepseek_det.tools.cli import main
from deepseek_det.tools.plan import GIB, estimate
from deepseek_det.weights.offload import HostCopy
from deepseek_det.weights.table import WeightTable
from tests.engine.driver import Bench
from tests.helpers import small_engine
from tests.models.shapes import V2_LITE, V3, listing
from tests.models.v4_shapes import FLASH, PRO

PUBLISHED = {
    "V3": V3,
    "V3.2": V3
    | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    },
    "Kimi-K2": V3
    | {
        "vocab_size": 163840,
        "num_attention_heads": 64,
        "n_routed_experts": 384,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 131072,
    },
}
ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}


@pytest.mark.parametrize("gpus", [8, 16])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_shards(name, gpus):
    values = PUBLISHED[name] | {"num_nextn_predict_layers": 0}
    found = estimate(parse_config(values), Layout(gpus, gpus, gpus), 141 * GIB)
    share = sum(
        math.prod(shape) * ITEM_BYTES[kind] / (gpus if ".experts." in tensor else 1)
        for tensor, (shape, kind) in listing(values).items()
    )
    # The listing lacks V3.2's indexer, and kv_b_proj is held dequantized.
    assert share < found.weight_bytes < share + 2.5 * GIB
    assert (found.cache_tokens > 100_000) == ((name, gpus) != ("Kimi-K2", 8))


@pytest.mark.parametrize(
    ("gpus", "dp"),
    [(8, 8), (16, 1), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(8, 1), (16, 16)])],
)
@pytest.mark.parametrize("values", [FLASH, PRO], ids=["flash", "pro"])
def test_v4_shards(values, gpus, dp):
    """An expert's weight takes 17 / 32 of a byte. At 16 ranks, two share each of Flash's groups."""
    found = estimate(parse_config(values), Layout(gpus, dp, dp), 141 * GIB)
    sizes = ("num_hidden_layers", "n_routed_experts", "hidden_size", "moe_intermediate_size")
    experts = 3 * math.prod(values[name] for name in sizes) * 17 / 32
    others = (found.weight_bytes - experts / gpus) * gpus / dp
    assert 0.03 * experts < others < 0.25 * experts
    assert found.cache_tokens > 2**20


@pytest.mark.parametrize("name", ["v3-fp8", "gpt-oss-mxfp4", "v4-fp4"])
def test_the_weights_that_are_counted_are_those_that_a_rank_allocates(name):
    config = parse_config(CONFIGS[name])
    layout = Layout(4, dp=2, ep=2)
    table = WeightTable(torch.bfloat16, torch.device("cpu"), layout.attention(0))
    table.expert_shard = layout.experts(0)
    table.stays_fp8 = random_source(table.device, config).is_fp8
    build_decoder(config, table)
    allocated = sum(storage.nbytes() for storage, _ in HostCopy(table, lambda: None)._copies)
    assert rank_size(config, layout, fp8=config.is_fp8).weight_bytes == allocated


@pytest.mark.parametrize(
    ("name", "changes", "flags"),
    [
        ("v3", {"num_nextn_predict_layers": 1}, {"speculative_algorithm": "EAGLE"}),
        ("v41", {"engram_layer_ids": []}, {"speculative_algorithm": "DSPARK"}),
        ("v3", {}, {"speculative_algorithm": "STANDALONE"}),
        ("v3", {}, {"enable_return_routed_experts": True}),
    ],
)
def test_a_drafter_and_routed_experts_take_what_they_take_in_the_server(
    checkpoint, name, changes, flags
):
    folder = checkpoint(name, **changes)
    if flags.get("speculative_algorithm") == "STANDALONE":
        flags = flags | {"speculative_draft_model_path": str(checkpoint("v2"))}
    args = ServerArgs(str(folder), dtype="bfloat16", max_running_requests=4, **flags)
    model = Bench(folder, "cpu", dtype="bfloat16", **flags).model
    parts = [model, *filter(None, [model.draft])]
    tables = {id(part.weights): part.weights for part in parts}.values()
    held = sum(x.nbytes for table in tables for x in table.held_tensors())
    memory = held + 2**22
    args = args.replace(mem_fraction_static=0.9)
    found = estimate(model.config, Layout(), memory, args)
    assert found.weight_bytes == held
    pools = [part.cache_specs(args.enable_return_routed_experts) for part in parts]
    room = int(0.9 * memory) - held - 4 * 4 * model.config.max_positions
    assert found.cache_tokens == slots_within(room, pools, 4)
    plain = ServerArgs(str(folder), max_running_requests=4, mem_fraction_static=0.9)
    assert 0 < found.cache_tokens < estimate(model.config, Layout(), memory, plain).cache_tokens


def test_the_command_lists_what_fits_and_says_when_nothing_does(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(V2_LITE))

    def plan(gpus, memory):
        status = main(["plan", str(tmp_path), "--gpus", str(gpus), "--gpu-memory", str(memory)])
        return status, capsys.readouterr().out

    status, table = plan(2, 80)
    rows = [line.split("  ")[0] for line in table.splitlines()[1:]]
    assert status == 0
    assert rows == [str(Layout(2, dp, ep)) for dp in (1, 2) for ep in (1, 2)]
    per_rank, in_all = (int(cell.replace(",", "")) for cell in table.split()[-2:])
    assert in_all == 2 * per_rank

    status, message = plan(1, 24)
    assert status == 1 and "weights take at least 29.3 GiB" in message
    status, message = plan(3, 80)
    assert status == 1 and "does not divide the model's 16 attention heads" in message


def test_a_short_context_bounds_the_cache_as_in_the_server():
    config = parse_config(
        CONFIGS["llama"] | {"max_position_embeddings": 2048, "rope_scaling": None}
    )
    assert estimate(config, Layout(4, dp=4), 80 * GIB).cache_tokens == 1024 // 4 * 2048


@pytest.mark.parametrize("memory", ["143771", "141000000000"])
def test_memory_in_a_smaller_unit_is_refused(memory, capsys):
    assert main(["plan", "unused", "--gpus", "8", "--gpu-memory", memory]) == 2
    assert "--gpu-memory is in GiB" in capsys.readouterr().err


@pytest.mark.slow
def test_v4_without_expert_dtype_has_fp8_experts_and_an_override_changes_that(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(PRO | {"expert_dtype": None}))
    command = ["plan", str(tmp_path), "--gpus", "8", "--gpu-memory", "141"]
    assert main(command) == 1
    assert "at least 186.4 GiB" in capsys.readouterr().out
    assert main([*command, "--json-model-override-args", '{"expert_dtype": "fp4"}']) == 0
    assert "101.9 GiB" in capsys.readouterr().out


def test_the_servers_sizing_flags_apply(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(V2_LITE))
    flags = ["--context-length", "1000", "--max-running-requests", "7"]
    assert main(["plan", str(tmp_path), "--gpus", "1", "--gpu-memory", "80", *flags]) == 0
    assert capsys.readouterr().out.split()[-1] == "7,000"


def test_an_nvfp4_checkpoint_is_refused_as_the_server_refuses_it(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(V3 | {"quantization_config": None}))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(StartupError, match='quant_algo is "NVFP4"') as refusal:
        small_engine(tmp_path)
    assert main(["plan", str(tmp_path), "--gpus", "16", "--gpu-memory", "141"]) == 2
    assert str(refusal.value) in capsys.readouterr().err


def test_v3_has_its_published_number_of_active_parameters():
    config = parse_config(V3)
    decoder = build_decoder(config, WeightTable(torch.bfloat16, torch.device("meta")))
    assert round(active_parameters(decoder) / 1e9) == 37
