"""A server with --transcript-dir, and the commands that use it."""

import asyncio
import json
import os
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from safetensors.torch import load_file, save_file

from deepseek_det import Engine, StartupError
from deepseek_det.client.weights_digest import ServedWeights, weights_digest
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.transcripts.format import encode
from deepseek_det.transcripts.reading import read_transcript
from tests.helpers import running_server
from tests.server.calls import ENDLESS, KEY, Api, finish, lasting, wait_until
from tests.tools.conftest import CHAT, DETERMINISTIC, TOOLS, lines_of, write_rows

FLAGS = ("--tool-call-parser", "qwen")
GENERATE = "/generate"
CHATS = "/v1/chat/completions"
STOPPED = {"logit_bias": {"300": 100}, "stop": " w300 w3"}
STOPS = {"stop": [f"{index}{'x' * 1000}" for index in range(256)]}
SHORT = {"max_new_tokens": 6}
SCORES = {"return_logprob": True, "logprob_start_len": 1, "token_ids_logprob": [7]}
CALLS = [
    (GENERATE, {"text": ["a", "bc"], "sampling_params": SHORT | {"n": 2}}),
    (GENERATE, {"input_ids": [5, 6], "sampling_params": SHORT | STOPPED, "stream": True}),
    (GENERATE, {"text": "abc", "sampling_params": SHORT, **SCORES, "logprob_temperature": 2}),
    (GENERATE, {"text": "a", "sampling_params": SHORT | {"regex": "[a-f]{3}"}}),
    ("/v1/completions", {"prompt": [[5, 6, 7]], "max_tokens": 1, "echo": True, "logprobs": 1}),
    ("/v1/completions", {"prompt": "Zoë", "max_tokens": 6, "stream": True, "seed": 3}),
    (CHATS, CHAT | {"logprobs": True, "top_logprobs": 2, "user": "a label"}),
    (CHATS, CHAT | TOOLS | {"stream": True}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 4}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recording") / "new" / "folder"


@pytest.fixture(scope="module")
def recording_server(checkpoint, folder):
    flags = (*DETERMINISTIC, *FLAGS, "--transcript-dir", folder, "--api-key", KEY)
    with running_server(checkpoint("v3"), *flags) as server:
        yield server


@pytest.fixture
def api(recording_server):
    yield Api(recording_server, KEY)
    assert "Traceback" not in recording_server.log


@pytest.fixture
def url(recording_server):
    return "--url", recording_server.url, "--api-key", KEY


@pytest.fixture
def newest(folder):
    return lambda: max(folder.iterdir())


def test_every_route_is_recorded_and_verifies(api, command, url, newest, tmp_path):
    before = len(lines_of(newest()))
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda call: api.call(*call), CALLS))
    assert [reply.status for reply in replies] == [200] * len(CALLS)
    assert api.call("/health_generate").status == 200
    records = read_transcript(newest()).lines[before - 1 :]
    assert len(records) == 12 and "a label" not in newest().read_text()
    answers = [record.answers[0].as_json() for record in records]
    (scored,) = [answer for answer in answers if "input_token_ids_logprobs" in answer]
    given = replies[2].json["meta_info"]
    assert scored["logprobs"] == [entry[0] for entry in given["output_token_logprobs"]]
    assert scored["input_token_logprobs"] == [entry[:2] for entry in given["input_token_logprobs"]]
    for place in (url, ()):
        status, output = command("verify", newest(), *place)
        assert status == 0 and "VERIFIED" in output, output
    assert len(lines_of(newest())) == before + 12  # checks are not answers

    lines = lines_of(newest())
    forged = next(line for line in lines[1:] if "input_top_logprobs" in line["answers"][0])
    forged["answers"][0]["input_token_logprobs"][2][0] += 1e-6
    chat = next(line for line in lines[1:] if "messages" in line["request"])
    chat["request"]["messages"][-1]["content"] = "Another question"
    status, output = command("verify", write_rows(tmp_path / "forged.jsonl", lines), *url)
    assert status == 1 and "input_token_logprobs[2] is altered" in output
    assert "prompt_ids are not the tokens" in output


@pytest.mark.slow
def test_a_client_gets_what_a_plain_server_gives_for_the_reported_noise(api, server):
    for extra in ({}, STOPPED):
        for options in ({}, SCORES):
            body = {"text": "again", "sampling_params": SHORT | extra, **options}
            ours = api.ok(GENERATE, body)
            noise = {key: ours["meta_info"][key] for key in ("sampling_seed", "sample_index")}
            body["sampling_params"] |= noise
            for replica in (Api(server), api):
                assert lasting(replica.ok(GENERATE, body)) == lasting(ours)


def test_the_folder_and_its_files_are_private(api, folder, newest):
    assert [path.stat().st_mode & 0o777 for path in (folder, newest())] == [0o700, 0o600]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (GENERATE, {"text": "a", "sampling_params": {"max_new_tokens": 1, "n": 600, **STOPS}}),
        (GENERATE, {"text": ["a", "b"] * 20, "sampling_params": {"max_new_tokens": 1, **STOPS}}),
        (GENERATE, {"text": ["a" * 2000, "b" * 2000], "sampling_params": SHORT | {"n": 20}}),
        (CHATS, CHAT | {"n": 20, **STOPS}),
    ],
    ids=["samples", "prompts", "long prompts", "chat"],
)
def test_a_large_field_is_recorded_once_for_a_call(
    api, command, url, newest, tmp_path, route, body
):
    newest().rename(tmp_path / "before")
    api.ok(route, body)
    lines = read_transcript(newest()).lines
    assert newest().stat().st_size < 5 * len(json.dumps(body)) + 500 * len(lines)
    assert len(lines) >= 20 and len(encode(lines[-1])) > len(json.dumps(body)) / 2
    header, *rows = lines_of(newest())
    status, output = command("verify", write_rows(tmp_path / "start", [header, *rows[:40]]), *url)
    assert status == 0, output
    status, output = command("verify", write_rows(tmp_path / "end", [header, *rows[1:]]), *url)
    assert status == 2 and "same_as takes" in output
    newest().rename(tmp_path / "after")
    api.ok(CHATS, CHAT)


@pytest.mark.parametrize(
    "disturb",
    [
        lambda path: path.rename(path.with_suffix(".old")),
        lambda path: path.unlink(),
        lambda path: path.write_text(""),
        lambda path: (path.unlink(), path.write_text("someone else's\n")),
        lambda path: shutil.rmtree(path.parent),
    ],
    ids=["moved", "deleted", "emptied", "replaced", "folder deleted"],
)
def test_a_file_that_is_taken_away_is_followed_by_a_new_one(api, folder, newest, disturb):
    old = newest()
    disturb(old)
    left = {path: path.read_bytes() for path in folder.glob("*")}
    assert api.call("/health").status == 200
    answer = api.ok(GENERATE, {"text": "a", "sampling_params": SHORT})
    (line,) = read_transcript(newest()).lines
    assert newest().name > old.name and line.answers[0].output_ids == answer["output_ids"]
    assert left == {path: path.read_bytes() for path in left}


@pytest.mark.slow
def test_two_servers_share_a_folder_and_a_stop_records_the_streams_that_it_cuts(
    api, command, url, checkpoint, folder, tmp_path
):
    for path in list(folder.iterdir()):
        path.rename(tmp_path / path.name)
    flags = (*DETERMINISTIC, *FLAGS, "--transcript-dir", folder, "--shutdown-timeout", 0)
    with running_server(checkpoint("v3"), *flags) as server:
        second = Api(server)
        (own,) = folder.iterdir()
        delivered = [
            replica.ok(GENERATE, {"text": f"Turn {turn}", "sampling_params": SHORT})["output_ids"]
            for turn, replica in enumerate([second, api] * 3)
        ]
        connection = second.begin(GENERATE, ENDLESS | {"stream": True})
        with closing(connection), connection.getresponse() as response:
            first = response.readline()
            server.process.terminate()
            events = [line[5:] for line in (first, *response) if line.startswith(b"data: {")]
        *_, last, error = map(json.loads, events)
        assert server.process.wait() == 0 and "error" in error
    (other,) = set(folder.iterdir()) - {own}
    *whole, cut = (line.answers[0] for line in read_transcript(own).lines)
    assert [answer.output_ids for answer in whole] == delivered[::2]
    assert [line.answers[0].output_ids for line in read_transcript(other).lines] == delivered[1::2]
    assert cut.is_aborted and cut.output_ids[: len(last["output_ids"])] == last["output_ids"]
    status, output = command("verify", own, *url)
    assert status == 0 and "Answers without log-probs, whose tokens and text are checked" in output

    lines = lines_of(own)
    lines[-1]["answers"][0]["output_ids"][-1] ^= 1
    assert command("verify", write_rows(own, lines), *url)[0] == 1
    own.unlink()


@pytest.mark.slow
def test_a_stream_is_recorded_when_the_engine_dies(checkpoint, tmp_path):
    with running_server(checkpoint("v3"), *DETERMINISTIC, "--transcript-dir", tmp_path) as server:
        connection = Api(server).begin(GENERATE, ENDLESS | {"stream": True, "return_logprob": True})
        with closing(connection), connection.getresponse() as response:
            first = json.loads(response.readline()[5:])
            for child in psutil.Process(server.process.pid).children():
                child.kill()
            response.read()
        assert server.process.wait() == 1
    ((answer,),) = (line.answers for line in read_transcript(tmp_path).lines)
    assert answer.is_aborted and len(answer.logprobs) == len(answer.output_ids)
    assert answer.logprobs[0] == first["meta_info"]["output_token_logprobs"][0][0]


def test_a_stream_that_is_left_is_recorded_as_far_as_it_went(api, command, url, newest):
    before = len(lines_of(newest()))
    connection = api.begin(GENERATE, ENDLESS | {"stream": True})
    with closing(connection), connection.getresponse() as response:
        assert response.readline().startswith(b"data: {")
    (line,) = wait_until(lambda: lines_of(newest())[before:])
    assert line["answers"][0]["finish_reason"] == {"type": "abort"}
    status, output = command("verify", newest(), *url)
    assert status == 0 and "checked as far as they go: 1" in output


def test_a_full_disk_stops_answers_fails_health_and_loses_no_stream(api, newest):
    body = {"text": "a", "sampling_params": SHORT}
    for _ in range(5):  # the log is under the same limit
        api.ok(GENERATE, body | {"text": "a" * 3000})
    before = newest().read_bytes()
    pid = api.server.process.pid
    usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (len(before) + 40, usual[1]))
    try:
        long = {"max_new_tokens": 40, "ignore_eos": True}
        *events, last = api.call(GENERATE, body | {"sampling_params": long, "stream": True}).events
        replies = [api.call(GENERATE, body), api.call("/health"), api.call("/health_generate")]
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)
    assert [last["error"]["code"], *(reply.status for reply in replies)] == [507, 507, 507, 503]
    assert all("--transcript-dir: File too large" in reply.message for reply in replies)
    assert events and not any(event["meta_info"]["finish_reason"] for event in events)
    assert newest().read_bytes() == before

    assert api.call("/health").status == 200
    api.ok(GENERATE, body)
    *_, streamed, later = lines_of(newest())
    assert len(streamed["answers"][0]["output_ids"]) == 40
    assert later["index"] == before.count(b"\n")


@pytest.mark.slow
def test_run_writes_the_same_file_through_a_server(api, command, url, checkpoint, tmp_path):
    rows = [{"text": "a", "sampling_params": SHORT | {"n": 2}}, CHAT, CHAT | TOOLS] * 2
    prompts = write_rows(tmp_path / "prompts.jsonl", rows)
    api.ok(CHATS, CHAT)  # another client's repeats do not count
    own = ("--model-path", checkpoint("v3"), "--device", "cpu", *DETERMINISTIC, *FLAGS)
    assert command("run", prompts, "-o", tmp_path / "served", *url)[0] == 0
    assert command("run", prompts, "-o", tmp_path / "own", *own)[0] == 0
    assert (tmp_path / "served").read_bytes() == (tmp_path / "own").read_bytes()
    answers = [answer for line in lines_of(tmp_path / "own")[1:] for answer in line["answers"]]
    assert len({tuple(answer["logprobs"]) for answer in answers if answer["text"][0] != "<"}) == 6

    status, output = command("run", write_rows(prompts, [CHAT | {"top_p": 2}]), *url)
    assert status == 2 and "line 1: top_p must be" in output
    status, output = command("verify", tmp_path / "own", *url, "--dtype", "float32")
    assert status == 2 and "--dtype cannot go with --url" in output
    assert "answered 401" in command("verify", tmp_path / "own", *url[:2])[1]


@pytest.mark.parametrize(
    "task",
    [
        {"action": "erase"},
        {"action": "judge", "line": {"answers": 5}},
        {"action": "judge"},
        {"action": "answer", "body": {"text": ["a", "b"], "sampling_params": {}}},
        {"action": "prepare", "route": "/v1/responses", "body": {}},
    ],
)
def test_a_malformed_task_is_refused(api, task):
    assert api.call("/transcript", task).status == 400


def test_new_weights_start_a_new_file_and_a_kill_loses_nothing(
    api, command, checkpoint, folder, newest, tmp_path
):
    """It ends the module's server."""
    assert api.ok("/model_info")["weights_digest"] == weights_digest(checkpoint("v3"))
    other = shutil.copytree(checkpoint("v3"), tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["model.norm.weight"] *= 2
    save_file(tensors, other / "model.safetensors")
    long = {"text": "a", "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}}
    spanning = api.begin(GENERATE, long | {"stream": True, "rid": "long"})
    with closing(spanning), spanning.getresponse() as response:
        response.readline()
        api.ok("/pause_generation", {"mode": "retract"})
        api.ok("/update_weights_from_disk", {"model_path": str(other), "weight_version": "two"})
        api.ok("/continue_generation", {})
        api.call("/abort_request", {"rid": "long"})
        response.read()
    assert api.ok("/model_info")["weights_digest"] == weights_digest(other)

    bodies = [{"text": "a", "sampling_params": {"max_new_tokens": 2**n}} for n in range(10)]
    connections = [api.begin(GENERATE, body) for body in bodies]
    received = [finish(connection).json["output_ids"] for connection in connections[:3]]
    os.killpg(api.server.process.pid, signal.SIGKILL)
    api.server.process.wait()
    for connection in connections:
        connection.close()
    header, *lines = lines_of(newest())
    assert header["weight_updates"] == 1
    assert {line["weight_version"] for line in lines} == {"two"}
    assert all(ids in [line["answers"][0]["output_ids"] for line in lines] for ids in received)
    status, output = command("verify", newest())
    assert status == 3 and "request 0, which spans a weight update: " in output
    assert "holds 2 transcripts" in command("verify", folder)[1]

    # The mark excuses no altered answer, and an unfinished line is no pass either.
    lines = [line | {"index": index} for index, line in enumerate(lines[1:])]
    assert command("verify", write_rows(tmp_path / "rest", [header, *lines]))[0] == 0
    with (tmp_path / "rest").open("a") as file:
        file.write('{"index":99,"requ')
    status, output = command("verify", tmp_path / "rest")
    assert status == 3 and "The last line is unfinished" in output
    altered = lines[0] | {"spans_update": True, "answers": lines[1]["answers"]}
    assert command("verify", write_rows(tmp_path / "rest", [header, altered, *lines[1:]]))[0] == 3

    # As earlier releases wrote after an update from a trainer's memory.
    unknown = write_rows(tmp_path / "unknown.jsonl", [header | {"weights": "unknown"}, *lines])
    for model, expected in ((other, 0), (checkpoint("v3"), 3)):
        status, output = command("verify", unknown, "--model-path", model)
        assert status == expected and "The weights cannot be compared" in output


def test_weights_that_changed_before_they_were_hashed_have_no_digest(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("v3"), tmp_path / "model")
    loaded = ServedWeights(str(folder), "auto", None, 0, threading.Event(), None)
    tensors = load_file(checkpoint("v3") / "model.safetensors")
    save_file(tensors, folder / "model.safetensors", {"saved": "again"})
    sent = ServedWeights(
        str(checkpoint("v3")),
        "tensor",
        None,
        1,
        threading.Event(),
        lambda updates: asyncio.sleep(0),
    )
    assert [asyncio.run(weights.digest()) for weights in (loaded, sent)] == ["unknown"] * 2


def test_flags_that_cannot_be_obeyed_are_refused(command, tmp_path):
    with pytest.raises(StartupError, match="needs --enable-deterministic-inference"):
        ServerArgs("model", transcript_dir="folder")
    with pytest.raises(StartupError, match="only the HTTP server"):
        Engine("model", enable_deterministic_inference=True, transcript_dir="folder")
    (file := tmp_path / "run.jsonl").touch()
    assert "only the server records" in command("verify", file, "--transcript-dir", tmp_path)[1]
    status, output = command("check", file)
    assert status == 2 and "use deepseek-det verify" in output
