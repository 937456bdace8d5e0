"""DeepSeek-V4.1: against two other implementations, and in its published form and sizes."""

import dataclasses
import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from deepseek_det.distributed.layout import Layout
from deepseek_det.errors import StartupError
from deepseek_det.models.engram import classes_of, head_primes, multipliers
from deepseek_det.models.families import build_decoder, build_drafter, parse_config, random_source
from deepseek_det.models.sizing import rank_size
from deepseek_det.scheduler.batch import ModelInputs
from deepseek_det.weights.deepseek_v4 import stored_name
from deepseek_det.weights.names import SCALES
from deepseek_det.weights.table import WeightTable
from deepseek_det_kernels.attention.plan import Spans

from ..engine.driver import Bench
from ..helpers import python_with, random_prompt, scored_output, small_engine
from .driver import load, logits
from .test_v4 import edited
from .v4_shapes import V41_FLASH

META = torch.device("meta")
PROMPT = random_prompt(150)  # far past the window, the chosen entries and the candidate blocks
ANCHORS = [3, 12, 22, 100]
ORACLES = {
    "nemo": ["nemo-automodel==0.7.0", "pillow"],
    "mlx": ["mlx==0.32.5", "mlx-cpu==0.32.5", "mlx-lm==0.32.2"],
}


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    """oracle(name, folder): what NVIDIA's or Apple's implementation computes for PROMPT."""
    work = tmp_path_factory.mktemp("oracles")
    inputs = {"token_ids": torch.tensor(PROMPT), "anchors": torch.tensor(ANCHORS)}
    save_file(inputs, work / "in")
    script = Path(__file__).with_name("v41_oracles.py")

    def run(name, folder):
        if not (work / name).exists():
            python_with(work / name, ["--no-deps", *ORACLES[name]], borrowing=True)
        command = [
            work / name / "bin/python",
            "-P",
            script,
            name,
            folder,
            work / "in",
            work / "out",
        ]
        subprocess.run(command, check=True)
        return {key: x.clone() for key, x in load_file(work / "out").items()}

    return run


def errors(found, expected):
    """The largest error of each position's log-probs."""
    return (found.log_softmax(1) - expected.log_softmax(1)).abs().amax(1)


@torch.no_grad()
def draft_logits(folder):
    """DSpark's logits for the block at each anchor, each after the prompt's own token."""
    bench = Bench(folder, "cpu", dtype="float32", speculative_algorithm="DSPARK")
    runner = bench.core(len(PROMPT)).pipeline.runner
    model = runner.draft.model
    ids = np.array(PROMPT)
    runner.run(ModelInputs(Spans.single(0, len(ids), 1), ids, np.arange(len(ids)) + 1))
    blocks = []
    for anchor in ANCHORS:
        page = (anchor - 1) // runner.pool.page + 1
        spans = Spans.single(anchor, anchor + 5, 1)
        noisy = np.array([ids[anchor], *[519] * 4])
        pages = np.array([[page, page - 1]] * 5)
        hidden = runner.draft.run(ModelInputs(spans, noisy, 0 * noisy, window_pages=pages))
        before = torch.tensor(PROMPT[anchor : anchor + 5])
        bias = model.decoder.markov_bias(model.ops, model.parallel, before)
        blocks.append(model.logits(hidden) + bias)
    return torch.cat(blocks)


def test_the_model_and_dspark_are_within_1e_3_of_nvidias(checkpoint, oracle):
    folder = checkpoint("v41")
    expected = oracle("nemo", folder)
    found = logits(load(folder), PROMPT, cuts=[1, 2, 31, 149])
    assert errors(found, expected["logits"]).max() < 1e-3
    assert errors(draft_logits(folder), expected["drafts"]).max() < 1e-3
    for change in ({"candidate_source_layer_id": -1}, {"engram_pad_token_id": 3}):
        other = logits(load(checkpoint("v41", **change)), PROMPT)
        assert errors(other, expected["logits"]).max() > 1e-2, change


@pytest.mark.slow
def test_the_published_formats_and_the_rounded_cache_are_close_to_nvidias(checkpoint, oracle):
    """A value at the edge of two codes may fall on either side, so the median token is judged."""
    folder = checkpoint("v41-fp4")
    expected = oracle("nemo", folder)
    assert errors(logits(load(folder), PROMPT), expected["logits"]).median() < 1e-3
    assert errors(draft_logits(folder), expected["drafts"]).median() < 1e-3
    unrounded = logits(load(checkpoint("v41-fp4", round_kv_cache=False)), PROMPT)
    assert errors(unrounded, expected["logits"]).median() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [False, True])
def test_the_model_without_engram_is_within_1e_3_of_apples(checkpoint, oracle, rounds):
    folder = checkpoint("v41", engram_layer_ids=[], head_dim=64, round_kv_cache=rounds)
    found = errors(logits(load(folder), PROMPT), oracle("mlx", folder)["logits"])
    assert (found.median() if rounds else found.max()) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["v41", "v41-fp4"])
@pytest.mark.parametrize("changes", [{}, {"engram_layer_ids": [0, 3]}], ids=["usual", "first"])
def test_a_gpu_is_close_to_the_cpu(checkpoint, name, changes):
    folder = checkpoint(name, **changes)
    expected = logits(load(folder), PROMPT)
    found = errors(logits(load(folder, "cuda"), PROMPT, cuts=[149]), expected)
    assert (found.max() if name == "v41" else found.median()) < 1e-3


@pytest.mark.gpu
def test_weights_kept_in_fp8_have_the_bits_of_dequantized_ones(checkpoint):
    folder = checkpoint("v41-fp4")
    kept, dequantized = (load(folder, "cuda", torch.bfloat16, keep_fp8=on) for on in (True, False))
    assert not isinstance(kept.decoder.layers[0].attention.group_output, torch.Tensor)
    prompt = random_prompt(700)
    assert torch.equal(logits(kept, prompt, cuts=[600, 699]), logits(dequantized, prompt))


def test_the_hashes_constants_are_the_published_ones():
    engram = parse_config(V41_FLASH).engram
    assert [sum(head_primes(engram, layer)) for layer in (1, 14)] == [384006168, 384016682]
    assert multipliers(engram, 1) == [76632096046245, 4839876093313, 35959672319349, 73987337458391]


def test_tokens_that_differ_in_case_accents_or_spaces_share_a_class():
    words = [
        "Cafe",
        " café\n",
        "ＣＡＦＥ",
        "ca fe",
        " ",
        "\t\n",
        "\u0301",
        "\u0300",
        "\ufffdA",
        "\ufffda",
    ]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "Cafe"))
    assert classes_of(tokenizer) == [0, 0, 0, 1, 2, 2, 3, 4, 5, 6]


def test_another_models_tokenizer_is_refused(checkpoint, tmp_path):
    folder = edited(checkpoint("v41"), tmp_path, engram_compressed_vocab_size=500)
    with pytest.raises(StartupError, match="has 491 distinct tokens .* is 500"):
        load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="Engram needs the model's tokenizer"):
        load(folder)


def test_an_update_may_leave_the_tables_and_dspark_out(checkpoint, tmp_path):
    def answer(engine):
        params = {"max_new_tokens": 2}
        found = engine.generate(input_ids=PROMPT[:30], sampling_params=params, return_logprob=True)
        return scored_output(found), found["meta_info"]["weight_version"]

    folder = checkpoint("v41-fp4")
    tensors = load_file(folder / "model.safetensors")
    table = "layers.1.engram.embed.weight"
    flipped = {table: tensors[table].view(torch.uint8).flip(0).view(tensors[table].dtype)}
    trained = {name: x for name, x in tensors.items() if not re.search(r"^mtp|engram.embed", name)}
    with small_engine(folder, speculative_algorithm="DSPARK") as engine:
        expected, _ = answer(engine)
        engine.update_weights_from_tensor(list(trained.items()), weight_version="same")
        assert answer(engine) == (expected, "same")
        engine.update_weights_from_disk(str(edited(folder, tmp_path, flipped)))
        assert answer(engine)[0] != expected
        engine.update_weights_from_tensor(list(tensors.items()), weight_version="back")
        assert answer(engine) == (expected, "back")


# The tensors in each part of the published checkpoint, without the routers' biases for images.
# The counts are those that DGPP's loader checks against the files' headers.
PUBLISHED_COUNTS = (
    {f"layers.{layer}": 2333 for layer in range(40)}
    | {f"layers.{layer}": 2336 for layer in (24, 28, 32, 36)}
    | {"layers.1": 2339, "layers.2": 2341, "layers.8": 2341, "layers.14": 2347, "layers.20": 2340}
    | {"mtp.0": 800, "mtp.1": 797, "mtp.2": 801, "embed": 1, "norm": 1, "head": 1}
)
PUBLISHED_SHAPES = {
    "layers.3.ffn.experts.0.w1.weight": (2304, 2560),
    "layers.3.ffn.experts.0.w2.scale": (5120, 72),
    "layers.3.attn.wq_b.weight": (32768, 1280),
    "layers.3.attn.wo_a.weight": (8192, 4096),
    "layers.3.hc_attn_fn": (24, 20480),
    "layers.14.engram.embed.weight": (384016682, 256),
    "layers.14.engram.embed.scale": (384016682, 8),
    "layers.1.engram.wkv.weight": (25600, 6144),
    "mtp.0.main_proj.weight": (5120, 15360),
    "mtp.2.confidence_head.proj.weight": (1, 5376),
    "mtp.2.markov_head.head.weight": (129280, 256),
}


def laid_out(layout, rank):
    config = parse_config(V41_FLASH)
    table = WeightTable(torch.bfloat16, META, layout.attention(rank))
    table.expert_shard = layout.experts(rank)
    table.stays_fp8 = random_source(META, config).is_fp8
    build_drafter(config, table, build_decoder(config, table))
    return table


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(), Layout(8), Layout(16), Layout(16, 8, 16)], ids=str)
def test_every_published_tensor_has_a_place_and_the_ranks_shares_make_it_whole(layout):
    table = laid_out(layout, layout.tp - 1)
    names = [*table.placements]
    names += [stored_name(name + SCALES) for name in names if table.stays_fp8(name)]
    parts = Counter(re.match(r"\w+(\.\d+)?", name)[0] for name in names)
    assert parts == PUBLISHED_COUNTS
    assert parts.total() + 43 + 266 == 96085  # with those biases, and the vision tower
    shapes = {name: table.placements[name][0].piece.shape for name in PUBLISHED_SHAPES}
    assert shapes == PUBLISHED_SHAPES
    ranks = layout.tp // layout.dp
    for name, placements in table.placements.items():
        shape = placements[0].piece.shape
        held = sum(np.prod([len(part) for part in item.piece.ranges]) for item in placements)
        assert np.prod(shape) / held in (1, ranks), name
        assert placements[-1].piece.ranges[0].stop == shape[0], name


def test_a_token_takes_890_bytes_and_the_tables_lie_on_the_host():
    config = parse_config(V41_FLASH)
    config = dataclasses.replace(config, experts=dataclasses.replace(config.experts, count=8))
    size = rank_size(config, Layout(8), fp8=True)
    assert sum(spec.slot_bytes for spec in size.pools[0]) == 890
    assert size.host_bytes == (384006168 + 384016682) * (256 + 8)
    assert size.weight_bytes < 2**32
