"""The calls of slime, AReaL and verl, with the bodies and in the order that their clients send."""

import base64

import numpy as np
import pytest

from tests.engine.updates.broadcaster import Broadcaster, beside, described
from tests.engine.updates.versions import other_checkpoint, tensors_of
from tests.helpers import running_server, scored_output, small_engine

from .calls import DETERMINISTIC, ENDLESS, Api, finish

PROMPT = [5, 6, 7]
EXPERTS = {"return_logprob": True, "return_routed_experts": True}
SLIME = {
    "input_ids": PROMPT,
    "sampling_params": {
        "temperature": 0.8,
        "top_p": 1.0,
        "top_k": -1,
        "max_new_tokens": 4,
        "stop": None,
        "stop_token_ids": None,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
    },
    **EXPERTS,
}
AREAL = {
    "input_ids": PROMPT,
    "image_data": [],
    "sampling_params": {
        "top_p": 1.0,
        "top_k": 10**8,
        "max_new_tokens": 4,
        "temperature": 0.8,
        "stop_token_ids": [1],
        "ignore_eos": False,
        "skip_special_tokens": True,
        "frequency_penalty": 0.0,
    },
    "stream": False,
    **EXPERTS,
}


@pytest.fixture(scope="module")
def rl_server(model):
    flags = ["--enable-memory-saver", "--enable-return-routed-experts"]
    flags += ["--preferred-sampling-params", '{"sampling_seed": 42}']  # to compare answers
    with running_server(model, DETERMINISTIC, *flags) as server:
        yield server


@pytest.fixture
def api(rl_server, model):
    api = Api(rl_server)
    api.ok("/update_weights_from_disk", {"model_path": str(model), "weight_version": "0"})
    yield api
    api.wait_until_idle()
    assert "Traceback" not in rl_server.log


@pytest.fixture(scope="module")
def newer(model, tmp_path_factory):
    """Other weights, and the answer of an engine that leaves out dense layers' experts."""
    folder = other_checkpoint(model, tmp_path_factory.mktemp("newer"))
    with small_engine(
        folder, enable_return_routed_experts=True, routed_experts_layers="moe"
    ) as engine:
        return tensors_of(folder), engine.generate(**SLIME)


def experts_of(answer, layers):
    meta = answer["meta_info"]
    ids = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
    return ids.reshape(meta["prompt_tokens"] + meta["completion_tokens"] - 1, layers, 3)


def assert_answers_as(answer, expected):
    assert scored_output(answer) == scored_output(expected)
    dense, routed = np.split(experts_of(answer, 2), 2, axis=1)
    assert not dense.any() and (routed == experts_of(expected, 1)).all()


def send_in_buckets(api, trainer, tensors, **fields):
    pairs = list(tensors.items())
    for bucket in map(dict, (pairs[:20], pairs[20:])):
        body = described(bucket) | {"group_name": trainer.name} | fields
        reply, _ = beside(
            lambda body=body: api.ok("/update_weights_from_distributed", body),
            lambda bucket=bucket: trainer.send(bucket),
        )
        assert reply["success"]


def test_slime(api, newer):
    assert api.ok("/server_info")["enable_memory_saver"]
    trainer = Broadcaster()
    beside(lambda: api.ok("/init_weights_update_group", trainer.invitation), trainer.open)

    running = api.begin("/generate", ENDLESS | EXPERTS)
    api.wait_for_requests(1)
    (load,) = api.ok("/v1/loads?include=core")["loads"]
    assert load["num_running_reqs"] + load["num_waiting_reqs"] == 1
    api.ok("/pause_generation", {})
    assert finish(running).json["meta_info"]["finish_reason"]["type"] == "abort"
    assert api.call("/flush_cache").status == 200

    api.ok("/release_memory_occupation", {})
    assert api.ok("/get_load")[0]["released_tags"] == ["kv_cache", "weights"]
    api.ok("/resume_memory_occupation", {"tags": ["weights"]})
    send_in_buckets(api, trainer, newer[0], flush_cache=False, weight_version="1")
    api.ok("/continue_generation", {})
    api.ok("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
    assert api.ok("/get_weight_version") == {"weight_version": "1"}
    assert_answers_as(api.ok("/generate", SLIME), newer[1])
    assert api.ok("/destroy_weights_update_group", {"group_name": trainer.name})["success"]
    trainer.close()


def test_areal(api, newer):
    trainer = Broadcaster()
    invitation = trainer.invitation | {"master_port": str(trainer.invitation["master_port"])}
    beside(lambda: api.ok("/init_weights_update_group", invitation), trainer.open)
    api.ok("/pause_generation", {})
    held = api.begin("/generate", AREAL)
    api.wait_for_requests(1)
    send_in_buckets(api, trainer, newer[0], abort_all_requests=True)
    api.ok("/continue_generation", {})
    trainer.close()
    meta = finish(held).json["meta_info"]
    assert meta["finish_reason"]["type"] == "abort"
    assert (meta["output_token_logprobs"], meta["routed_experts"]) == ([], None)

    api.ok("/pause_generation", {})
    api.ok("/release_memory_occupation", {})
    api.ok("/resume_memory_occupation", {})
    api.ok("/continue_generation", {})
    assert_answers_as(api.ok("/generate", AREAL), newer[1])


def test_verl(api):
    before = api.ok("/generate", SLIME)
    api.ok("/release_memory_occupation", {"tags": ["kv_cache", "weights"]})
    api.ok("/resume_memory_occupation", {"tags": ["weights"]})
    pickled = api.call("/update_weights_from_tensor", {"serialized_named_tensors": ["AAAA"]})
    assert pickled.status == 400 and "/update_weights_from_distributed" in pickled.message
    api.ok("/resume_memory_occupation", {"tags": ["kv_cache"]})
    assert scored_output(api.ok("/generate", SLIME)) == scored_output(before)


def test_a_new_label_aborts_what_runs_under_the_old_one(api):
    running = api.begin("/generate", ENDLESS)
    api.wait_for_requests(1)
    assert api.ok("/update_weight_version", {"new_version": "7"})["new_version"] == "7"
    metas = [finish(running).json["meta_info"], api.ok("/generate", SLIME)["meta_info"]]
    assert [meta["weight_version"] for meta in metas] == ["0", "7"]
    assert metas[0]["finish_reason"]["type"] == "abort"
