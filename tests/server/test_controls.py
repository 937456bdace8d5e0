import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.helpers import scored_output, small_engine

from .calls import ENDLESS, finish, wait_until

PROMPT = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 8}, "return_logprob": True}


def test_new_weights_answer_as_a_fresh_engine_and_show_their_version(api, model, tmp_path):
    newer = shutil.copytree(model, tmp_path / "newer")
    save_file(
        {name: -x for name, x in load_file(model / "model.safetensors").items()},
        newer / "model.safetensors",
    )
    before = api.ok("/generate", PROMPT)
    assert api.ok("/update_weights_from_disk", {"model_path": str(newer), "weight_version": "7"})[
        "success"
    ]
    after = api.ok("/generate", PROMPT)
    about = api.ok("/model_info")
    flags = api.ok("/server_info")
    api.ok(
        "/update_weights_from_disk",
        {"model_path": str(model), "weight_version": "default", "flush_cache": False},
    )
    assert (
        after["meta_info"]["weight_version"]
        == about["weight_version"]
        == flags["weight_version"]
        == "7"
    )
    assert about["model_path"] == str(newer)
    with small_engine(newer) as engine:
        assert (
            scored_output(engine.generate(**PROMPT))
            == scored_output(after)
            != scored_output(before)
        )
    assert scored_output(api.ok("/generate", PROMPT)) == scored_output(before)


def test_a_refused_update_says_why_and_changes_nothing(api, tmp_path):
    before = api.ok("/model_info")
    for path, body, why in (
        ("/update_weights_from_disk", {"model_path": str(tmp_path / "absent")}, "absent"),
        ("/update_weights_from_disk", {"model_path": "/" + "a" * 300}, "aaa"),
        ("/update_weights_from_disk", {"model_path": "~no-such-user/model"}, "no-such-user"),
        (
            "/update_weights_from_disk",
            {"model_path": before["model_path"], "load_format": "pt"},
            "load_format",
        ),
        (
            "/update_weights_from_disk",
            {"model_path": before["model_path"], "keep_pause": True},
            "keep_pause",
        ),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["AAAA"]}, "pickle"),
    ):
        reply = api.call(path, body)
        assert (reply.status, reply.json.get("success")) == (400, False) and why in reply.json[
            "message"
        ], reply.raw
    assert api.ok("/model_info") == before


@pytest.mark.parametrize(
    ("hold", "undo"),
    [
        ("/pause_generation", "/continue_generation"),
        ("/release_memory_occupation", "/resume_memory_occupation"),
    ],
)
def test_requests_wait_while_the_engine_is_held_and_keep_their_bits(api, hold, undo):
    before = api.ok("/generate", PROMPT)
    api.ok(hold, b"")
    waiting = api.begin("/generate", PROMPT)
    api.wait_for_requests(1)
    seen = (
        api.ok("/get_load")[0]["num_waiting_reqs"],
        api.call("/health").status,
        api.call("/health_generate").status,
    )
    api.ok(undo, {})
    assert seen == (1, 200, 503) and scored_output(finish(waiting).json) == scored_output(before)


def test_a_pause_may_abort_what_runs(api):
    running = api.begin("/generate", ENDLESS)
    api.wait_for_requests(1)
    api.ok("/pause_generation", {"mode": "abort"})
    api.ok("/continue_generation", {})
    assert finish(running).json["meta_info"]["finish_reason"]["type"] == "abort"


def test_an_update_whose_caller_leaves_while_it_waits_is_withdrawn(api, model):
    def pending():
        return api.ok("/get_load")[0]["pending_controls"]

    before = api.ok("/model_info")
    running = api.begin("/generate", ENDLESS)
    api.wait_for_requests(1)
    body = {"model_path": str(model), "weight_version": "left"}
    update = api.begin("/update_weights_from_disk", body)
    wait_until(lambda: pending() == ["update_weights_from_disk"])
    update.close()
    wait_until(lambda: not pending())
    running.close()
    api.wait_for_requests(0)
    assert api.ok("/model_info") == before


def test_the_info_routes_say_when_the_weights_are_dummies(api, model):
    api.ok("/update_weights_from_disk", {"model_path": str(model), "load_format": "dummy"})
    formats = [api.ok(route)["load_format"] for route in ("/model_info", "/server_info")]
    api.ok("/update_weights_from_disk", {"model_path": str(model)})
    assert formats == ["dummy", "dummy"] and api.ok("/model_info")["load_format"] == "auto"
