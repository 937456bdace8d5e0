"""After an update an engine answers as a fresh one with those weights does;
after a refusal, as it did before.
"""

import itertools
import json
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from deepseek_det import RequestError
from deepseek_det.engine.control import weight_updates
from tests.helpers import small_engine

from .versions import Version, answers, ask, assert_serves, other_checkpoint, state, tensors_of

NORM = "model.norm.weight"
STACK = "model.layers.1.mlp.experts.gate_up_proj"


def fresh(folder, device="cpu", **flags):
    with small_engine(folder, device, **flags) as engine:
        return Version(folder, answers(engine))


@pytest.mark.parametrize("name", ["v2", "v3-fp8", "qwen3-moe", "gpt-oss", "gpt-oss-mxfp4"])
def test_an_updated_engine_equals_a_fresh_one(name, checkpoint, tmp_path):
    check_both_ways(checkpoint(name), tmp_path, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["v3", "v3-fp8"])
def test_captured_graphs_read_the_new_weights(name, checkpoint, tmp_path):
    check_both_ways(checkpoint(name), tmp_path, "cuda")


def check_both_ways(folder, tmp_path, device):
    new = fresh(other_checkpoint(folder, tmp_path), device)
    with small_engine(folder, device) as engine:
        old = Version(folder, answers(engine))
        assert old.answers != new.answers
        engine.update_weights_from_tensor(
            {name: x.to(device) for name, x in new.tensors.items()}, weight_version="2"
        )
        assert_serves(engine, new, "2")
        engine.update_weights_from_disk(folder, weight_version="3")
        assert_serves(engine, old, "3")


def test_an_update_drops_the_cache_and_never_keeps_the_old_version(engine, versions):
    ask(engine)
    assert all(result["meta_info"]["cached_tokens"] for result in ask(engine))
    engine.update_weights_from_disk(versions[1].folder)
    assert not any(result["meta_info"]["cached_tokens"] for result in ask(engine))
    assert_serves(engine, versions[1], "old+1")
    assert state(engine)["model_path"] == str(versions[1].folder)
    # The test checkpoints hold the dummy weights.
    engine.update_weights_from_disk("anything", "dummy")
    assert_serves(engine, versions[0], "old+2")


@pytest.mark.parametrize(
    ("name", "changes"), [("v3", {}), ("qwen3-moe", {}), ("llama", {"tie_word_embeddings": True})]
)
def test_a_transformers_model_is_taken_as_it_is_or_as_it_saves_itself(
    name, changes, checkpoint, tmp_path
):
    from transformers import AutoModelForCausalLM

    folder = checkpoint(name, **changes)
    new = fresh(other_checkpoint(folder, tmp_path / "new"))
    model = AutoModelForCausalLM.from_pretrained(new.folder, dtype=torch.float32)
    assert "lm_head.weight" in model.state_dict() and (STACK in model.state_dict()) == (
        name != "llama"
    )
    model.save_pretrained(tmp_path / "saved")
    with small_engine(folder) as engine:
        engine.update_weights_from_tensor(
            model.state_dict(keep_vars=True).items(), weight_version="live"
        )
        assert_serves(engine, new, "live")
        engine.update_weights_from_disk(folder)
        engine.update_weights_from_disk(tmp_path / "saved", weight_version="saved")
        assert_serves(engine, new, "saved")


def test_fp8_experts_may_be_stacked_with_their_scales(checkpoint, tmp_path):
    folder = checkpoint("v3-fp8", moe_intermediate_size=256)
    new = fresh(other_checkpoint(folder, tmp_path))
    tensors = new.tensors
    prefix = "model.layers.1.mlp.experts"
    for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        for suffix in ("", "_scale_inv"):
            experts = [
                [tensors.pop(f"{prefix}.{i}.{part}_proj.weight{suffix}") for part in parts]
                for i in range(12)
            ]
            tensors[f"{prefix}.{stack}{suffix}"] = torch.stack(
                [torch.cat(halves) for halves in experts]
            )
    with small_engine(folder) as engine:
        engine.pause_generation()
        with pytest.raises(RequestError, match="weight_scale_inv is missing from this call"):
            engine.update_weights_from_tensor({STACK: tensors[STACK]})
        with pytest.raises(RequestError, match="in the same call as its FP8 weight"):
            engine.update_weights_from_tensor({f"{STACK}_scale_inv": tensors[f"{STACK}_scale_inv"]})
        engine.continue_generation()
        engine.update_weights_from_tensor(tensors)
        assert_serves(engine, new, "default+1")


def test_a_head_that_differs_from_its_tied_embedding_is_refused(checkpoint):
    folder = checkpoint("llama", tie_word_embeddings=True)
    tensors = tensors_of(folder)
    with small_engine(folder) as engine, pytest.raises(RequestError, match="this model ties them"):
        engine.update_weights_from_tensor(
            tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}
        )


def test_refused_tensors_leave_the_old_weights_serving(engine, versions):
    new = versions[1].tensors
    norm = new[NORM]
    for tensors, cause in [
        (new | {NORM: norm[:-1]}, rf"{NORM} has shape \(95,\)"),
        (new | {"model.nrom.weight": norm}, "no tensor model.nrom.weight"),
        (new | {NORM: norm.long()}, "unsupported type torch.int64"),
        (new | {NORM: norm.to("meta")}, "must be dense and hold data"),
        (new | {NORM: norm.to_sparse()}, "must be dense and hold data"),
        (new | {NORM: norm.tolist()}, "must be a plain tensor, not list"),
        (new | {NORM: norm.to(torch.float8_e4m3fn)}, "scale_inv is missing"),
        (new | {STACK: torch.zeros(12, 80, 96)}, "given twice"),
        (new | {STACK: torch.zeros(11, 80, 96)}, "of 12 experts"),
        ({name: x for name, x in new.items() if name != NORM}, f"lacks {NORM}; send buckets"),
        (list(new.values()), r"\(name, tensor\) pairs"),
        ([], "at least one"),
    ]:
        with pytest.raises(RequestError, match=cause):
            engine.update_weights_from_tensor(tensors, weight_version="new")
    with pytest.raises(RequestError, match="weight_version must be a string"):
        engine.update_weights_from_tensor(new, weight_version=2)
    assert_serves(engine, versions[0], "old")


def test_a_refused_checkpoint_leaves_the_old_weights_serving(engine, versions, tmp_path):
    def refused(path, cause, *load_format):
        with pytest.raises(RequestError, match=cause):
            engine.update_weights_from_disk(path, *load_format, weight_version="new")

    folder = shutil.copytree(versions[1].folder, tmp_path / "copy")
    file = folder / "model.safetensors"
    tensors = versions[1].tensors
    refused(tmp_path / "absent", "is not a folder")
    refused("/" + "x" * 1000, "cannot be read")
    refused("/" + "x" * 5000, "at most 4096 characters")
    refused(folder, "load_format 'pt'", "pt")
    file.write_bytes(file.read_bytes()[:-1])
    refused(folder, "truncated or damaged")
    save_file(tensors | {NORM: tensors[NORM][:-1]}, file)
    refused(folder, f"{NORM} has shape")
    save_file({name: x for name, x in tensors.items() if name != NORM}, file)
    refused(folder, f"{NORM} is missing")
    file.rename(folder / "pytorch_model.bin")
    refused(folder, "must be in safetensors files")
    save_file(tensors, file)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 500}))
    refused(folder, "holds another model: its rope")
    values = json.loads((versions[1].folder / "config.json").read_text())
    for key, value in (("rope_theta", 10**400), ("num_hidden_layers", 10**12)):
        config.write_text(json.dumps(values | {key: value}))
        refused(folder, f"config.json: {key} is 1000")
    too_long = values["rope_scaling"] | {"original_max_position_embeddings": 10**400}
    config.write_text(json.dumps(values | {"rope_scaling": too_long}))
    refused(folder, "too large")
    assert_serves(engine, versions[0], "old")


def test_buckets_serve_only_when_the_last_has_come(engine, versions):
    *first, last = versions[1].tensors.items()
    engine.pause_generation()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(answers, engine)
        while not state(engine)["waiting"]:
            time.sleep(0.01)
        for start in range(0, len(first), 16):
            engine.update_weights_from_tensor(first[start : start + 16], weight_version="new")
        with pytest.raises(RequestError, match=f"lacks {last[0]}$"):
            engine.continue_generation()
        assert (state(engine)["paused"], state(engine)["weight_version"], waiting.done()) == (
            True,
            "old",
            False,
        )
        engine.update_weights_from_tensor([last])
        engine.flush_cache()
        engine.continue_generation()
        assert waiting.result() == versions[1].answers
    assert_serves(engine, versions[1], "new")


def test_buckets_of_two_versions_do_not_add_up(engine, versions):
    old, new = (list(version.tensors.items()) for version in versions)
    engine.pause_generation()
    engine.update_weights_from_tensor(old[:10], weight_version="1")
    engine.update_weights_from_tensor(new[10:], weight_version="2")
    with pytest.raises(RequestError, match="and 9 more"):
        engine.continue_generation()
    engine.update_weights_from_tensor(new[:10], weight_version="2")
    engine.continue_generation()
    assert_serves(engine, versions[1], "2")


def test_a_partial_update_keeps_the_other_tensors(engine, versions, tmp_path):
    folder = shutil.copytree(versions[0].folder, tmp_path / "mixed")
    change = {NORM: versions[1].tensors[NORM]}
    save_file(versions[0].tensors | change, folder / "model.safetensors")
    engine.update_weights_from_tensor(change, weight_version="mixed", partial=True)
    assert_serves(engine, fresh(folder), "mixed")
    assert answers(engine) != versions[0].answers


def test_nothing_is_served_after_a_failed_copy_until_an_update_succeeds(
    engine, versions, monkeypatch
):
    load = weight_updates.load_weights

    def fail_halfway(table, source, names, progress):
        load(table, source, names[: len(names) // 2], progress)
        raise OSError("Input/output error")

    with (
        monkeypatch.context() as patch,
        pytest.raises(RequestError, match="failed while copying.*Input/output"),
    ):
        patch.setattr(weight_updates, "load_weights", fail_halfway)
        engine.update_weights_from_disk(versions[1].folder, weight_version="new")
    for result in ask(engine):
        reason = result["meta_info"]["finish_reason"]
        assert (result["output_ids"], reason["status_code"]) == (
            [],
            500,
        ) and "weight update" in reason["message"]
    with pytest.raises(RequestError, match="cannot continue"):
        engine.continue_generation()
    engine.update_weights_from_disk(versions[1].folder, weight_version="new")
    assert_serves(engine, versions[1], "new")


def test_the_engine_keeps_none_of_the_callers_tensors(engine, versions):
    tensors = versions[1].tensors
    storage = weakref.ref(tensors[NORM].untyped_storage())
    engine.update_weights_from_tensor(tensors)
    for tensor in tensors.values():
        tensor.zero_()
    del tensors, tensor
    deadline = time.monotonic() + 10
    while storage() is not None:  # the engine's threads may still be returning
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert_serves(engine, versions[1], "old+1")


def test_a_generator_may_reuse_its_buffer(engine, versions):
    def through_one_buffer(wrap):
        buffer = torch.empty(2**16)
        for name, tensor in versions[1].tensors.items():
            yield name, wrap(buffer[: tensor.numel()].view(tensor.shape).copy_(tensor))

    with pytest.raises(RequestError, match="share their memory"):
        engine.update_weights_from_tensor(through_one_buffer(torch.nn.Parameter))
    engine.update_weights_from_tensor(through_one_buffer(lambda view: view), weight_version="new")
    assert_serves(engine, versions[1], "new")


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_tied_head_counts_in_whichever_call_it_comes(checkpoint, tmp_path, tp_size):
    folder = checkpoint("llama", tie_word_embeddings=True)
    old = fresh(folder)
    new = fresh(other_checkpoint(folder, tmp_path))
    name = "model.embed_tokens.weight"

    def buckets(version):
        rest = version.tensors
        table = rest.pop(name)
        return {"head": {"lm_head.weight": table}, "embedding": {name: table}, "rest": rest}

    with small_engine(folder, tp_size=tp_size) as engine:
        for turn, order in enumerate(itertools.permutations(buckets(old))):
            version, other = (old, new) if turn % 2 else (new, old)
            engine.pause_generation()
            for place, key in enumerate(order):
                if place == 1 and order[2] == "rest":
                    with pytest.raises(RequestError, match="this model ties them"):
                        engine.update_weights_from_tensor(buckets(other)[key])
                engine.update_weights_from_tensor(buckets(version)[key], weight_version=str(turn))
            engine.continue_generation()
            assert_serves(engine, version, str(turn))
        for key in ("rest", "head"):
            engine.update_weights_from_tensor(buckets(new)[key], weight_version="7", partial=True)
        assert_serves(engine, new, "7")


def test_the_engine_reports_during_a_long_update_and_loses_no_request(
    engine, versions, monkeypatch
):
    load = weight_updates.load_weights
    copying = threading.Event()
    may_end = threading.Event()

    def slow_load(*arguments, **options):
        copying.set()
        may_end.wait()
        load(*arguments, **options)

    monkeypatch.setattr(weight_updates, "load_weights", slow_load)
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(engine.update_weights_from_disk, versions[1].folder)
            assert copying.wait(60)
            later = pool.submit(answers, engine)
            while not engine._client.unfinished:
                time.sleep(0.01)
            during = pool.submit(state, engine).result(60)
        finally:
            may_end.set()
        assert during["pending_controls"] == ["update_weights_from_disk"]
        assert later.result() == versions[1].answers
