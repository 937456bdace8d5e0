"""From checkpoint files to the layers' tensors."""

import json
import math
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from deepseek_det.distributed.parallel import Shard
from deepseek_det.errors import StartupError
from deepseek_det.models.families import build_decoder, parse_config, read_config
from deepseek_det.models.synthetic import CONFIGS
from deepseek_det.weights.loader import check_weights, load_weights
from deepseek_det.weights.sources import RandomSource, SafetensorsSource
from deepseek_det.weights.table import WeightTable
from deepseek_det_kernels.weight_formats import Fp8Weight

from ..helpers import assert_same_bits, random_prompt, scored_output, small_engine
from ..models.driver import load, logits
from ..models.reference import plain_tensors
from ..models.shapes import V2_LITE, V3, listing

PROMPT = random_prompt(20)
LAYER = "model.layers.1"


@pytest.fixture
def edited(checkpoint, tmp_path):
    """edited("v3", {name: tensor, or None to drop it}): a copy of that checkpoint."""

    def make(name, changes):
        folder = shutil.copytree(checkpoint(name), tmp_path / name)
        tensors = load_file(checkpoint(name) / "model.safetensors") | changes
        save_file(
            {key: value for key, value in tensors.items() if value is not None},
            folder / "model.safetensors",
        )
        return folder

    return make


class ListedSource(SafetensorsSource):
    """Files that have headers and no data."""

    TYPES = {"BF16": torch.bfloat16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}

    def __init__(self, tensors):
        self.tensors = tensors
        self.files = dict.fromkeys(tensors, self)
        self.taken = set()

    def get_slice(self, name):
        shape, kind = self.tensors[name]
        return SimpleNamespace(get_shape=lambda: shape, get_dtype=lambda: kind)

    def get_tensor(self, name):
        self.taken.add(name)
        shape, kind = self.tensors[name]
        return torch.empty(shape, dtype=self.TYPES[kind], device="meta")


def load_on_meta(values):
    source = ListedSource(listing(values))
    table = WeightTable(torch.bfloat16, torch.device("meta"), stays_fp8=source.is_fp8)
    decoder = build_decoder(parse_config(values), table)
    check_weights(table, source)
    load_weights(table, source, progress=False)
    return source, table, decoder


@pytest.mark.slow
def test_all_of_v3s_91991_tensors_load_without_being_allocated():
    source, _, decoder = load_on_meta(V3)
    assert len(source.tensors) == 91_991
    assert source.taken == {
        name for name in source.tensors if not name.startswith("model.layers.61.")
    }
    experts = decoder.layers[60].mlp.experts.gate_up
    assert (
        isinstance(experts, Fp8Weight)
        and experts.values.is_meta
        and experts.shape == (257, 4096, 7168)
    )


def test_v2_lite_has_5291_tensors_and_its_published_size():
    source, table, _ = load_on_meta(V2_LITE)
    assert len(source.taken) == len(source.tensors) == 5_291
    assert sum(math.prod(shape) for shape, _ in source.tensors.values()) == 15_706_484_224
    assert (
        sum(target.numel() for items in table.placements.values() for *_, target in items)
        == 15_706_484_224
    )


def test_gpt_oss_experts_stay_in_four_bits(checkpoint, device):
    for weight in (
        (mlp := load(checkpoint("gpt-oss-mxfp4"), device).decoder.layers[0].mlp).experts.gate_up,
        mlp.experts.down,
    ):
        assert 8 * (weight.values.nbytes + weight.scales.nbytes) / weight.shape.numel() == 4.25


def test_stray_and_mtp_tensors_and_float32_norms_change_nothing(checkpoint, edited):
    tensors = load_file(checkpoint("v3") / "model.safetensors")
    changes = {name: tensor.float() for name, tensor in tensors.items() if "norm" in name}
    changes |= {
        name.replace(".2.", ".3.", 1): -tensor
        for name, tensor in tensors.items()
        if "layers.2." in name
    }
    changes["model.layers.3.eh_proj.weight"] = torch.ones(96, 192)
    changes[f"{LAYER}.self_attn.rotary_emb.inv_freq"] = torch.ones(56)
    found, expected = (
        load(folder, dtype=torch.bfloat16) for folder in (edited("v3", changes), checkpoint("v3"))
    )
    assert_same_bits(logits(found, PROMPT), logits(expected, PROMPT))


def test_the_routers_bias_stays_in_float32(checkpoint):
    stored = load_file(checkpoint("v3") / "model.safetensors")[
        f"{LAYER}.mlp.gate.e_score_correction_bias"
    ]
    assert_same_bits(
        load(checkpoint("v3"), dtype=torch.bfloat16).decoder.layers[1].mlp.choice_bias, stored
    )


@pytest.mark.parametrize("shard", [Shard(), Shard(1, 2), Shard(3, 4)])
@pytest.mark.parametrize("keep_fp8", [False, True])
def test_fp8_scales_follow_blocks_of_128_with_a_short_last_one(checkpoint, shard, keep_fp8):
    expected = plain_tensors(checkpoint("v3-fp8"))
    table = load(checkpoint("v3-fp8"), keep_fp8=keep_fp8, shard=shard).weights
    placements = [placement for items in table.placements.values() for placement in items]
    assert any(isinstance(target, Fp8Weight) for *_, target in placements) == keep_fp8
    for piece, _, target in placements:
        found = target.dequantized(torch.float32) if isinstance(target, Fp8Weight) else target
        assert_same_bits(
            found,
            expected[piece.name][tuple(slice(part.start, part.stop) for part in piece.ranges)],
        )


def test_files_are_found_through_the_index_whatever_their_names(checkpoint, tmp_path):
    tensors = load_file(checkpoint("v3-fp8") / "model.safetensors")
    names = ["model-1-of-2.safetensors", "model-00002-of-000002.safetensors"]
    # A matrix is apart from its scales.
    files = {name: names[name.endswith("_scale_inv")] for name in tensors}
    for file in names:  # each also holds a stale copy of the other's tensors
        save_file(
            {name: x if files[name] == file else x[:0] for name, x in tensors.items()},
            tmp_path / file,
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    shutil.copy(checkpoint("v3-fp8") / "config.json", tmp_path)
    assert_same_bits(logits(load(tmp_path), PROMPT), logits(load(checkpoint("v3-fp8")), PROMPT))
    (tmp_path / names[1]).unlink()
    with pytest.raises(StartupError, match=f"{names[1]} is missing"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "value", "problem"),
    [
        ("v3", "mlp.experts.11.up_proj.weight", None, "is missing"),
        ("v3", "mlp.gate.e_score_correction_bias", None, "is missing"),
        (
            "v3",
            "self_attn.o_proj.weight",
            torch.ones(80, 96),
            "has shape (80, 96), but the config gives (96, 80)",
        ),
        (
            "v3",
            "self_attn.o_proj.weight",
            torch.ones(96, 80, dtype=torch.int8),
            "has the unsupported type I8",
        ),
        ("v3-fp8", "self_attn.o_proj.weight_scale_inv", None, "is missing"),
        ("v3-fp8", "self_attn.o_proj.weight_scale_inv", torch.ones(1, 1), "has shape (1, 1)"),
        ("qwen2", "self_attn.k_proj.bias", None, "is missing"),
        ("gpt-oss", "self_attn.sinks", None, "is missing"),
        ("gpt-oss", "mlp.experts.down_proj", torch.ones(10, 96, 160), "has shape (10, 96, 160)"),
        (
            "gpt-oss-mxfp4",
            "mlp.experts.down_proj_scales",
            torch.ones(10, 96, 5),
            "has the unsupported type F32",
        ),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(edited, name, tensor, value, problem):
    with pytest.raises(StartupError, match=re.escape(f"tensor {LAYER}.{tensor} {problem}")):
        load(edited(name, {f"{LAYER}.{tensor}": value}))


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file_is_refused_by_name(edited, kept):
    path = edited("llama", {}) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match="model.safetensors is truncated"):
        load(path.parent)


def test_a_clone_without_git_lfs_is_told_so(edited):
    path = edited("llama", {}) / "model.safetensors"
    path.write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"
    )
    with pytest.raises(StartupError, match="git lfs pull"):
        load(path.parent)


def test_pickled_weights_are_not_read(edited):
    folder = edited("llama", {})
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="weights must be in safetensors files"):
        load(folder)


@pytest.mark.parametrize("name", ["v3", "gpt-oss-mxfp4"])
def test_a_dummy_tensor_depends_on_its_name_alone(checkpoint, device, name):
    def targets(seed, folder):
        torch.manual_seed(seed)
        table = load(
            folder, device, source=RandomSource(torch.device(device), read_config(folder))
        ).weights
        return {key: items[0].target for key, items in table.placements.items()}

    deep = targets(0, checkpoint(name))
    shallow = targets(1, checkpoint(name, num_hidden_layers=2))
    for key, target in shallow.items():
        assert_same_bits(target, deep[key])
    assert not torch.equal(
        *(deep[f"model.layers.{layer}.self_attn.o_proj.weight"] for layer in (0, 1))
    )


@pytest.mark.parametrize("name", ["v3-fp8", "gpt-oss-mxfp4"])
def test_dummy_weights_need_only_a_config_and_equal_the_synthetic_checkpoints(
    checkpoint, tmp_path, name
):
    def answer(folder, **flags):
        with small_engine(folder, skip_tokenizer_init=True, **flags) as engine:
            params = {"max_new_tokens": 3}
            return scored_output(
                engine.generate(input_ids=PROMPT, sampling_params=params, return_logprob=True)
            )

    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    assert answer(tmp_path, load_format="dummy") == answer(checkpoint(name))
