import json
import logging
import socket
import subprocess
import sys

import pytest

from deepseek_det import StartupError
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.generation import limits
from deepseek_det.logs import configure_logging
from tests.helpers import random_prompt, running_server

from .calls import DETERMINISTIC, ENDLESS, KEY, POISON, Api, finish, lasting


def nested(levels):
    return (
        b'{"text": "a", "sampling_params": {"max_new_tokens": 0}, "user": '
        + b"[" * levels
        + b"]" * levels
        + b"}"
    )


BAD_REQUESTS = [
    ("/generate", b"", "not valid JSON"),
    ("/generate", b'{"text": "a"', "not valid JSON"),
    ("/generate", b'{"text": "\xff"}', "not valid JSON"),
    ("/generate", b'{"input_ids": [' + b"1" * 5000 + b"]}", "not valid JSON"),
    ("/generate", b'["a"]', "JSON object"),
    ("/generate", nested(limits.NESTING), "nest at most 64"),
    ("/generate", nested(200_000), "nest at most 64"),
    ("/generate", b'{"text": "a", "sampling_params": {"temperature": NaN}}', "temperature"),
    ("/generate", b'{"text": "a", "sampling_params": {"top_p": 1e999}}', "top_p"),
    ("/generate", {"text": "\ud83d", "stream": True}, "text has a lone surrogate"),
    ("/generate", {"text": "a", "sampling_params": {"\ud83d\n": 1}}, "unknown key"),
    ("/generate", {"input_ids": [[2], [2, 520]]}, "prompt 1: input_ids[1]"),
    ("/generate", {"input_ids": [2] * 6000}, "6000 tokens"),
    ("/generate", {"text": "a", "sampling_params": {"sampling_seed": 2**64}}, "sampling_seed"),
    ("/v1/completions", {"prompt": "a", "\ud83d": 1}, "is not supported"),
    ("/tokenize", {"prompt": ["a", 1]}, "prompt[1]"),
    ("/detokenize", {"tokens": [[2], [2**40]]}, "tokens[1][0]"),
    ("/detokenize", {}, "tokens"),
    ("/tokenize", {"prompt": "a", "add_generation_prompt": False}, "add_generation_prompt"),
    ("/detokenize", {"tokens": [2], "clean_up_tokenization_spaces": False}, "clean_up"),
    ("/detokenize", {"tokens": [2] * (limits.TOKENIZED_IDS + 1)}, "at most 1048576"),
    ("/abort_request", {"rid": "a", "exact": 0}, "exact"),
    ("/pause_generation", {"clear_cache": False}, "clear_cache"),
    ("/abort_request", {"rid": 5}, "rid"),
    ("/flush_cache?timeout=nan", b"", "timeout"),
    ("/flush_cache", b'{"timeout": -1}', "timeout"),
    ("/flush_cache", b'{"timeuot": 5}', "timeuot"),
    ("/get_load?audit=maybe", None, "audit"),
    ("/pause_generation", {"mode": "later"}, "mode"),
    ("/release_memory_occupation", {"tags": ["optimizer"]}, "tags"),
    ("/init_weights_update_group", {"master_address": "127.0.0.1"}, "master_port"),
    ("/update_weights_from_distributed", {"names": ["a"], "dtypes": [], "shapes": []}, "as many"),
    ("/update_weights_from_distributed", {"names": ["a"], "dtypes": ["int3"]}, "dtypes[0]"),
    ("/destroy_weights_update_group", {"group_name": "absent"}, "no group 'absent'"),
    ("/update_weight_version", {}, "new_version"),
    ("/v1/loads?format=prometheus", None, "format"),
    ("/update_weights_from_disk", {"model_path": "/a\0b"}, "model_path"),
]


def test_bad_requests_are_named_and_leave_a_neighbours_bits_alone(api):
    body = {
        "input_ids": random_prompt(30),
        "sampling_params": {"max_new_tokens": 100, "ignore_eos": True},
    }
    body["return_logprob"] = True
    alone = api.ok("/generate", body)
    neighbour = api.begin("/generate", body)
    for path, bad, named in BAD_REQUESTS:
        reply = api.call(path, bad)
        assert reply.status == 400 and named in reply.message, (path, reply.raw)
    assert lasting(finish(neighbour).json) == lasting(alone)


def test_json_is_read_in_any_encoding_and_up_to_the_nesting_limit(api):
    text = json.dumps({"text": "é", "sampling_params": {"max_new_tokens": 0}}, ensure_ascii=False)
    for encoding in ("utf-8-sig", "utf-16"):
        assert api.ok("/generate", text.encode(encoding))["meta_info"]["prompt_tokens"] == 3
    assert api.call("/generate", nested(limits.NESTING - 1)).status == 200


def test_unknown_routes_and_methods_get_the_same_shape_of_error(api):
    assert [api.call(path).json["error"]["code"] for path in ("/nowhere", "/generate")] == [
        404,
        405,
    ]


def test_a_body_over_the_limit_is_refused_before_it_is_read_or_as_it_arrives(api):
    announced = api.call("/generate", b"", headers={"Content-Length": str(limits.BODY_BYTES + 1)})
    chunked = api.call("/generate", (b" " * 2**20 for _ in range(limits.BODY_BYTES // 2**20 + 1)))
    assert announced.status == chunked.status == 413 and str(limits.BODY_BYTES) in chunked.message


def test_a_caller_that_leaves_in_mid_body_leaves_no_trace(api):
    api.begin("/generate", b'{"text": ', headers={"Content-Length": "100"}).close()
    assert api.generate("a")["output_ids"]


def test_a_request_larger_than_the_pool_is_refused(strict):
    reply = strict.call("/generate", {"input_ids": [2] * 3900})
    assert (
        reply.status == 400
        and "input_ids has 3900 tokens" in reply.message
        and "KV pool is 4000" in reply.message
    )


def test_a_full_queue_refuses_at_once_and_recovers(strict):
    held = [strict.begin("/generate", ENDLESS) for _ in range(3)]
    strict.wait_for_requests(3)
    for path, body in (("/generate", {"text": "a"}), ("/v1/completions", {"prompt": "a"})):
        for stream in (False, True):
            reply = strict.call(path, body | {"stream": stream})
            assert reply.status == 429 and "--max-queued-requests" in reply.message
    assert strict.call("/health_generate").status == 200
    for connection in held:
        connection.close()
    strict.wait_until_idle()
    assert strict.generate("a", {"max_new_tokens": 1})["output_ids"]


def test_nan_logits_fail_that_request_alone(strict):
    sampling = {"logit_bias": {str(POISON): -1e3}, "sampling_seed": 1}
    alone = strict.generate([5, 6], sampling)
    failed, neighbour = strict.generate([[5, POISON], [5, 6]], sampling)
    assert (
        lasting(neighbour) == lasting(alone)
        and failed["meta_info"]["finish_reason"]["status_code"] == 500
    )
    reply = strict.call("/generate", {"input_ids": [POISON]})
    assert reply.status == 500 and "not finite" in reply.message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
@pytest.mark.parametrize("paused", [False, True])
def test_a_caller_that_leaves_frees_its_requests_whether_they_run_or_wait(
    api, path, stream, paused
):
    bodies = {
        "/generate": ENDLESS,
        "/v1/completions": {"prompt": "a", "max_tokens": 5000, "ignore_eos": True},
    }

    def aborted():
        line = next(
            line
            for line in api.call("/metrics").raw.splitlines()
            if line.startswith(b"sglang:num_aborted")
        )
        return float(line.split()[-1])

    before = aborted()
    if paused:
        api.ok("/pause_generation", {})
    connection = api.begin(path, bodies[path] | {"stream": stream})
    api.wait_for_requests(1)
    connection.close()
    api.wait_until_idle()
    api.ok("/continue_generation", {})
    assert aborted() == before + 1


def test_a_reader_that_stalls_holds_up_no_one_and_loses_nothing(api):
    body = {
        "text": "a",
        "sampling_params": {"max_new_tokens": 150, "ignore_eos": True},
        "return_logprob": True,
    }
    # Cumulative events of 150 tokens would come to 160 MB, far over any socket buffer.
    body["top_logprobs_num"] = 500
    stalled = api.begin("/generate", body | {"stream": True})
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**18)
    expected = api.ok("/generate", body)
    api.wait_until_idle()
    events = finish(stalled).events
    assert lasting(events[-1]) == lasting(expected) and len(events) < 100


def test_with_a_key_every_route_but_health_needs_it(strict):
    paths = strict.ok("/openapi.json")["paths"]
    routes = [(path, method.upper()) for path in paths for method in paths[path]]
    for key in (None, KEY[:-1], KEY + "x", "é"):
        for path, method in [
            *routes,
            ("/openapi.json", "GET"),
            ("/metrics", "GET"),
            ("/health/", "GET"),
        ]:
            expected = 200 if path in ("/health", "/health_generate", "/metrics") else 401
            assert Api(strict.server, key).call(path, None, method).status == expected, path
    assert strict.call("/v1/models", headers={"Authorization": f"Basic {KEY}"}).status == 401
    assert strict.call("/v1/models", headers={"Authorization": f"bearer {KEY}"}).status == 200


def test_the_key_is_shown_nowhere(strict):
    import psutil

    children = psutil.Process(strict.server.process.pid).children(recursive=True)
    shown = [
        strict.ok("/server_info"),
        strict.ok("/model_info"),
        strict.server.log,
        ServerArgs("m", api_key=KEY),
    ]
    assert children and KEY not in repr(
        shown + [(child.cmdline(), child.environ()) for child in children]
    )


def test_an_empty_key_is_not_taken_for_no_key():
    with pytest.raises(StartupError, match="--api-key"):
        ServerArgs("model", api_key="")


def test_the_server_listens_on_loopback_only(server):
    import psutil

    listening = [
        item
        for item in psutil.Process(server.process.pid).net_connections()
        if item.status == "LISTEN"
    ]
    assert [tuple(item.laddr) for item in listening] == [("127.0.0.1", server.port)]


FORGERY = "x\n\ndata: [DONE]\r\n\u2028data: {}\x85\x1b[2K[2030-01-01 00:00:00] forged"


def test_text_cannot_forge_an_event_or_a_log_line(api, server):
    body = {"prompt": FORGERY, "echo": True, "max_tokens": 0, "stream": True, "rid": FORGERY}
    assert [
        (e["id"], e["choices"][0]["text"]) for e in api.call("/v1/completions", body).events
    ] == [(FORGERY, FORGERY)]
    api.ok(
        "/update_weights_from_disk",
        {"model_path": api.ok("/model_info")["model_path"], "weight_version": FORGERY},
    )
    api.ok(
        "/update_weights_from_disk",
        {"model_path": api.ok("/model_info")["model_path"], "weight_version": "default"},
    )
    assert "\x1b[2K" not in server.log and not any(
        line.startswith("data:") for line in server.log.splitlines()
    )


def test_a_log_record_is_one_line_and_its_traceback_is_indented(capsys, monkeypatch):
    logger = logging.getLogger("a_test_of_logs")
    monkeypatch.setattr(logger, "propagate", False)
    configure_logging("info", logger.name)
    logger.error("about %s", FORGERY, exc_info=ValueError(FORGERY))
    first, *rest = capsys.readouterr().err.splitlines()
    assert first.endswith("forged") and first.isprintable()
    assert rest and all(line.startswith("    ") and line.isprintable() for line in rest)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(model, tmp_path):
    pytest.importorskip("schemathesis")
    # A short context and a low default keep valid requests short.
    # A pause would hold all later ones.
    # Joining a group would send the server to made-up hosts.
    flags = ["--context-length", 160, "--preferred-sampling-params", '{"max_new_tokens": 4}']
    with running_server(model, DETERMINISTIC, *flags, "--max-queued-requests", 0) as server:
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{server.url}/openapi.json",
            "--seed",
            "0",
            "--checks",
            "not_a_server_error",
            "--max-examples",
            "200",
            "--request-timeout",
            "120",
            "--phases",
            "examples,coverage,fuzzing",
            "--no-color",
            "--exclude-path-regex",
            "pause_generation|release_memory|init_weights_update_group",
            "--suppress-health-check",
            "all",
        ]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(run.stdout)
        assert run.returncode == 0 and "passed" in run.stdout, run.stderr
        assert "Traceback" not in server.log
        Api(server).wait_until_idle()
