"""Weights that a trainer broadcasts over torch.distributed."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch

from deepseek_det import RequestError
from deepseek_det.distributed import weight_group
from deepseek_det.engine.calls import SetWeightVersion
from tests.helpers import free_port, small_engine

from .broadcaster import Broadcaster, beside, described
from .versions import Version, answers, ask, assert_serves, other_checkpoint, state, tensors_of

NORM = "model.norm.weight"


def joined(engine, ranks=1):
    trainer = Broadcaster(ranks)
    beside(lambda: engine.init_weights_update_group(**trainer.invitation), trainer.open)
    return trainer


def send(engine, trainer, tensors, **options):
    fields = described(tensors) | {"group_name": trainer.name} | options
    beside(lambda: engine.update_weights_from_distributed(**fields), lambda: trainer.send(tensors))


@pytest.mark.parametrize(
    ("ranks", "groups"), [(1, 1), (2, 1), pytest.param(2, 2, marks=pytest.mark.slow)]
)
def test_buckets_give_a_fresh_engines_answers_and_a_refusal_spoils_nothing(versions, ranks, groups):
    pairs = list(versions[1].tensors.items())
    layout = {"tp_size": ranks, "attn_dp_size": groups, "ep_size": groups}
    with small_engine(versions[0].folder, weight_version="old", **layout) as engine:
        trainer = joined(engine, ranks)
        with pytest.raises(RequestError, match="model.norm.weight has shape"):
            send(engine, trainer, dict(pairs) | {NORM: torch.ones(3)}, weight_version="bad")
        engine.release_memory_occupation(["weights"])
        with pytest.raises(RequestError, match="memory is released"):
            send(engine, trainer, dict(pairs))
        engine.resume_memory_occupation(["weights"])
        assert_serves(engine, versions[0], "old")

        engine.pause_generation("retract")
        for bucket in (pairs[:50], pairs[50:]):
            send(engine, trainer, dict(bucket), weight_version="new")
        engine.continue_generation()
        assert_serves(engine, versions[1], "new")
        engine.destroy_weights_update_group(trainer.name)
        trainer.close()
        with pytest.raises(RequestError, match="there is no group"):
            engine.update_weights_from_distributed([NORM], [torch.float32], [(96,)], trainer.name)


@pytest.mark.parametrize("name", ["v3-fp8", "v4-fp4"])
def test_quantized_weights_arrive_with_their_scales(checkpoint, tmp_path, name):
    newer = other_checkpoint(checkpoint(name, num_hidden_layers=1), tmp_path)
    with small_engine(newer) as engine:
        expected = answers(engine)
        engine.update_weights_from_disk(newer, "dummy")
        assert answers(engine) != expected
        trainer = joined(engine)
        tensors = tensors_of(newer)
        fields = described(tensors) | {"group_name": trainer.name}
        as_bytes = {name: x.view(torch.uint8) for name, x in tensors.items()}  # Gloo has no FP8
        beside(
            lambda: engine.update_weights_from_distributed(**fields), lambda: trainer.send(as_bytes)
        )
        trainer.close()
        assert answers(engine) == expected


def test_requests_wait_between_the_buckets_of_a_trainer_that_does_not_pause(engine, versions):
    trainer = joined(engine)
    pairs = list(versions[1].tensors.items())
    send(engine, trainer, dict(pairs[:50]))
    with ThreadPoolExecutor() as pool:
        held = pool.submit(assert_serves, engine, versions[1], "old+1")
        while not state(engine)["waiting"]:
            assert not held.done()
        send(engine, trainer, dict(pairs[50:]))
        held.result()
    trainer.close()


@pytest.mark.parametrize("ending", ["partial", "continue", "label"])
def test_a_trainer_can_end_an_update_that_leaves_tensors_out(engine, versions, ending):
    changed = {NORM: versions[1].tensors[NORM]}
    engine.update_weights_from_tensor(changed, partial=True)
    expected = Version(None, answers(engine))
    engine.update_weights_from_disk(versions[0].folder)
    assert_serves(engine, versions[0], "old+2")

    trainer = joined(engine)
    if ending == "continue":
        engine.pause_generation()
    send(engine, trainer, changed, weight_version="new", partial=ending == "partial")
    if ending == "continue":
        engine.continue_generation()
    if ending == "label":
        engine._call(SetWeightVersion("new"))
    assert_serves(engine, expected, "new")
    trainer.close()


def test_half_an_update_is_never_served_once_its_group_has_gone(engine, versions):
    trainer = joined(engine)
    send(engine, trainer, dict(list(versions[1].tensors.items())[:50]))
    engine.destroy_weights_update_group(trainer.name)
    trainer.close()
    reasons = [result["meta_info"]["finish_reason"] for result in ask(engine)]
    assert all("in the middle of a weight update" in reason["message"] for reason in reasons)
    engine.update_weights_from_disk(versions[1].folder, weight_version="new")
    assert_serves(engine, versions[1], "new")


def test_a_trainer_that_dies_in_mid_bucket_changes_no_weight(engine, versions):
    trainer = joined(engine)
    tensors = versions[1].tensors

    def die():
        trainer.send(dict(list(tensors.items())[:5]))
        trainer.close()

    fields = described(tensors) | {"group_name": trainer.name, "weight_version": "new"}
    with pytest.raises(RequestError, match="did not arrive.*must be made again"):
        beside(lambda: engine.update_weights_from_distributed(**fields), die)
    assert_serves(engine, versions[0], "old")


def test_a_group_that_cannot_be_joined_is_refused(engine, versions, monkeypatch):
    monkeypatch.setattr(weight_group, "JOIN", timedelta(seconds=0.2))
    for changes, cause in (
        ({"backend": "nccl"}, "use gloo"),
        ({"rank_offset": 2}, "no room"),
        ({"rank_offset": 0}, "rank_offset"),
        ({"master_port": free_port()}, "cannot be joined"),
    ):
        with pytest.raises(RequestError, match=cause):
            engine.init_weights_update_group(**Broadcaster().invitation | changes)
    assert_serves(engine, versions[0], "old")
