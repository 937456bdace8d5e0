"""Starting and stopping. Each test has a server process of its own."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from deepseek_det import EngineError
from deepseek_det.server import lifecycle, status
from tests.helpers import Server, child_environment, free_port, running_server

from .calls import DETERMINISTIC, ENDLESS, Api, finish, wait_until

psutil = pytest.importorskip("psutil")


def command(folder, *flags):
    return list(
        map(
            str,
            [
                sys.executable,
                "-m",
                "deepseek_det.launch_server",
                "--model",
                folder,
                "--device",
                "cpu",
                *flags,
            ],
        )
    )


def health(api):
    with contextlib.suppress(OSError):
        return api.call("/health").status


def children(server):
    found = psutil.Process(server.process.pid).children(recursive=True)
    assert found
    return found


def are_gone(processes):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


def test_sigterm_lets_requests_finish_refuses_new_ones_and_leaves_no_child(model):
    with running_server(model, DETERMINISTIC, "--skip-tokenizer-init") as server:
        api = Api(server)
        (engine,) = children(server)
        assert "--skip-tokenizer-init" in api.call("/v1/completions", {"prompt": [2]}).message
        engine.suspend()  # so that the request outlasts the checks
        body = {
            "input_ids": [2],
            "sampling_params": {"max_new_tokens": 20, "ignore_eos": True},
            "stream": True,
        }
        running = api.begin("/generate", body)
        running.sock.recv(1, socket.MSG_PEEK)  # its headers show that it is in
        os.killpg(server.process.pid, signal.SIGTERM)  # as a service manager does
        wait_until(lambda: health(api) == 503)
        assert api.call("/generate", ENDLESS).message == "the server is stopping"
        engine.resume()
        result = finish(running).events[-1]
        assert len(result["output_ids"]) == 20 and "text" not in result
        assert server.process.wait(60) == 0 and are_gone([engine]) and "Traceback" not in server.log


@pytest.mark.parametrize(
    "reason",
    [
        "timeout",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("second signal", "pause")),
    ],
)
def test_a_drain_that_cannot_finish_ends_with_errors(model, reason):
    with running_server(
        model, "--shutdown-timeout", 0.2 if reason == "timeout" else 1000
    ) as server:
        api = Api(server)
        started = children(server)
        if reason == "pause":
            api.ok("/pause_generation", {})
        running = api.begin("/generate", ENDLESS)
        api.wait_for_requests(1)
        server.process.send_signal(signal.SIGINT)
        if reason == "second signal":
            wait_until(lambda: health(api) == 503)
            server.process.send_signal(signal.SIGINT)
        assert finish(running).status == 503
        assert server.process.wait(60) == 0 and are_gone(started) and "Traceback" not in server.log


def test_if_the_engine_dies_requests_get_errors_and_the_server_exits(model):
    with running_server(model) as server:
        api = Api(server)
        whole = api.begin("/generate", ENDLESS)
        stream = api.begin("/generate", ENDLESS | {"stream": True})
        api.wait_for_requests(2)
        children(server)[0].kill()
        reply = finish(whole)
        assert (
            reply.status == 503 and "engine process ended" in reply.message and health(api) != 200
        )
        assert finish(stream).events[-1]["error"]["code"] == 503
        assert server.process.wait(60) == 1 and "Traceback" not in server.log
        assert server.log.splitlines()[-1].startswith(
            "error: the engine process ended with status -9 (killed"
        )


@pytest.mark.slow
def test_the_engine_does_not_outlive_a_killed_server(model):
    with running_server(model) as server:
        started = children(server)
        server.process.kill()
        assert wait_until(lambda: are_gone(started))


@pytest.mark.slow
def test_a_starting_server_answers_503_and_can_be_stopped(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    port = free_port()
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")  # reading it never ends, like a very slow load
    with subprocess.Popen(
        command(folder, "--port", port), env=child_environment(), start_new_session=True
    ) as process:
        try:
            api = Api(Server(process, port, None))
            assert wait_until(lambda: health(api)) == 503
            assert api.call("/generate", ENDLESS).message == "the server is starting"
            started = children(api.server)
            process.terminate()
            assert process.wait(60) == 0 and are_gone(started)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_health_fails_while_the_engine_is_stuck(monkeypatch):
    async def scenario():
        unstuck = asyncio.Event()
        pulse = status._Pulse(SimpleNamespace(failure=None, call=lambda name: unstuck.wait()))
        pulse.check()
        pulse.check()
        monkeypatch.setattr(status, "STUCK_SECONDS", -1)
        with pytest.raises(EngineError, match="has not answered"):
            pulse.check()
        unstuck.set()
        await asyncio.sleep(0)
        pulse.check()

    asyncio.run(scenario())


def last_words(folder, *flags):
    run = subprocess.run(
        command(folder, "--port", 0, "--log-level", "error", *flags),
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1 and len(run.stderr.splitlines()) == 1, run.stderr
    return run.stderr


def test_a_port_in_use_is_one_line(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            last_words(model, "--port", port)
            == f"error: cannot listen on 127.0.0.1:{port}: Address already in use\n"
        )


@pytest.mark.slow
def test_a_truncated_checkpoint_is_one_line(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size // 2)
    assert "model.safetensors is truncated" in last_words(folder)


@pytest.mark.slow
def test_too_little_memory_is_one_line(model):
    huge = '{"vocab_size": 1000000000, "hidden_size": 131072}'
    assert "too little memory" in last_words(
        model, "--load-format", "dummy", "--json-model-override-args", huge
    )


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_sigterm_waits_for_a_reply_that_is_still_being_read(model, stream):
    body = {
        "input_ids": [2] * 500,
        "sampling_params": {"max_new_tokens": 1},
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 500,
        "stream": stream,
    }
    with running_server(model, "--shutdown-timeout", 1000) as server:
        api = Api(server)
        unread = api.begin("/generate", body)
        unread.sock.recv(1, socket.MSG_PEEK)
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(lifecycle.LAST_WRITES_SECONDS + 10)
        reply = finish(unread)
        result = reply.events[-1] if stream else reply.json
        assert len(result["meta_info"]["input_top_logprobs"]) == 500
        assert server.process.wait(60) == 0 and "Traceback" not in server.log


@pytest.mark.slow
def test_a_caller_that_never_ends_its_request_is_cut_after_the_timeout(model):
    with (
        running_server(model, "--shutdown-timeout", 0.2) as server,
        socket.create_connection(("127.0.0.1", server.port)) as stalled,
    ):
        stalled.sendall(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        Api(server).ok("/get_load")
        server.process.terminate()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log
