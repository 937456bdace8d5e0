"""The KV pool's memory can be lent and taken back, and a shutdown frees everything."""

import gc
import weakref

import pytest
import torch

from deepseek_det import RequestError
from deepseek_det.cache.pool import KvPool
from deepseek_det.engine.control import memory_saver
from deepseek_det.models.model import Model
from tests.helpers import small_engine

from .versions import answers, ask, assert_serves, state


def instances(kind):
    return [item for item in gc.get_objects() if type(item) is kind]


def test_release_frees_the_pool_and_shutdown_the_weights(versions):
    others = instances(KvPool) + instances(Model)
    engine = small_engine(versions[0].folder)
    answers(engine)
    pool, model = (
        next(
            weakref.ref(item)
            for item in instances(kind)
            if not any(item is other for other in others)
        )
        for kind in (KvPool, Model)
    )
    engine.release_memory_occupation()
    assert pool() is None and model() is not None
    engine.shutdown()
    assert model() is None


def test_weights_can_be_updated_while_the_pool_is_lent(engine, versions):
    answers(engine)
    engine.release_memory_occupation()
    engine.update_weights_from_tensor(versions[1].tensors, weight_version="new")
    engine.resume_memory_occupation()
    assert_serves(engine, versions[1], "new")


def test_a_resume_that_finds_no_memory_can_be_tried_again(engine, versions, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    engine.release_memory_occupation()
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="too little memory"):
        patch.setattr(memory_saver, "make_runner", full)
        engine.resume_memory_occupation()
    assert state(engine)["memory_released"]
    engine.resume_memory_occupation()
    assert_serves(engine, versions[0], "old")


@pytest.mark.parametrize("name", ["v3-fp8", "gpt-oss-mxfp4"])
def test_released_weights_hold_no_memory_and_come_back_the_same(checkpoint, device, name):
    others = instances(Model)
    with small_engine(checkpoint(name), device, enable_memory_saver=True) as engine:
        (model,) = (item for item in instances(Model) if all(item is not x for x in others))
        storages = model.weights.storages()
        first = answers(engine)
        engine.release_memory_occupation()
        assert not any(storage.nbytes() for storage in storages)
        engine.resume_memory_occupation(["kv_cache"])
        assert state(engine)["memory_released"] and state(engine)["released_tags"] == ["weights"]
        engine.resume_memory_occupation(["weights"])
        assert answers(engine) == first


def test_nothing_is_served_from_discarded_weights_until_all_have_come_again(engine, versions):
    with pytest.raises(RequestError, match='discard_weights.*"weights" among the tags'):
        engine.release_memory_occupation(discard_weights=True)
    engine.release_memory_occupation(["kv_cache", "weights"], discard_weights=True)
    engine.resume_memory_occupation()
    first, *others = versions[1].tensors.items()
    for pairs in ([first], others[1:]):
        for result in ask(engine):
            assert "were discarded" in result["meta_info"]["finish_reason"]["message"]
        engine.update_weights_from_tensor(pairs, weight_version="new", partial=True)
    assert state(engine)["missing_tensors"] == 1
    engine.update_weights_from_tensor(others[:1], weight_version="new", partial=True)
    assert_serves(engine, versions[1], "new")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v3-fp8", "v4-fp4"])
def test_a_discard_copies_only_what_an_update_may_lack(checkpoint, device, name):
    folder = checkpoint(name, num_nextn_predict_layers=1)
    others = instances(Model)
    with small_engine(folder, device, speculative_algorithm="EAGLE") as engine:
        tables = [item.weights for item in instances(Model) if all(item is not x for x in others)]
        table = next(table for table in tables if table.optional)
        kept = [name for name in table.placements if name in table.optional or "tid2eid" in name]
        digests = engine.weight_digests(kept)
        first = answers(engine)
        engine.release_memory_occupation(["kv_cache", "weights"], discard_weights=True)
        assert not any(storage.nbytes() for storage in table.storages())
        engine.resume_memory_occupation()
        assert engine.weight_digests(kept) == digests
        gone = table.held_tensors(table.placements.keys() - kept)
        assert not any(tensor.view(torch.uint8).any() for tensor in gone)
        engine.update_weights_from_disk(folder)
        assert answers(engine) == first


@pytest.mark.gpu
def test_the_gpu_gets_its_memory_back(checkpoint):
    slots = 2**20
    pool = slots * 3 * (48 + 12) * 2  # layers, latent and rotary key, bfloat16
    gc.collect()
    before = torch.cuda.memory_allocated()
    engine = small_engine(checkpoint("v3"), "cuda", max_total_tokens=slots)
    first = answers(engine)
    for _ in range(2):
        serving = torch.cuda.memory_reserved()
        engine.release_memory_occupation()
        assert serving - torch.cuda.memory_reserved() >= pool
        engine.resume_memory_occupation()
        assert answers(engine) == first
    serving = torch.cuda.memory_reserved()
    engine.shutdown()
    assert serving - torch.cuda.memory_reserved() >= pool
    assert torch.cuda.memory_allocated() - before < 2**20  # less than the weights
