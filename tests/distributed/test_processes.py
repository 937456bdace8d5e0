"""The ranks start together and end together. A second machine is a second launcher, on loopback."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch.distributed as dist

from deepseek_det import EngineError, RequestError, StartupError
from tests.engine.updates.versions import other_checkpoint
from tests.helpers import child_environment, free_port, running_server, scored_output, small_engine

from .workload import PROMPTS, ask, bits, unsharded

psutil = pytest.importorskip("psutil")

ENDLESS = {"input_ids": PROMPTS[0], "sampling_params": {"max_new_tokens": 5000, "ignore_eos": True}}
SHORT = {
    "input_ids": PROMPTS[0],
    "sampling_params": {"max_new_tokens": 4, "sampling_seed": 7},
    "return_logprob": True,
}


def worker_ranks(pid=None):
    """Below the process, by rank."""
    found = {}
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "deepseek_det.engine.worker_rank" in (words := child.cmdline()):
                found[int(words[-2])] = child
    return found


def assert_all_end(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while any(map(alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def second_machine(folder, *flags, size=2):
    """Yields its launcher, and the flags of machine 0."""
    first = {"tp_size": size, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    command = [
        sys.executable,
        "-m",
        "deepseek_det.launch_server",
        "--model-path",
        str(folder),
        "--node-rank",
        "1",
    ]
    command += [
        "--tp",
        str(size),
        "--nnodes",
        "2",
        "--dist-init-addr",
        first["dist_init_addr"],
        "--port=0",
        *flags,
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=child_environment()
    ) as launcher:
        try:
            yield launcher, first
        finally:
            launcher.kill()


@pytest.mark.slow
def test_when_a_rank_dies_requests_fail_and_the_others_exit(checkpoint):
    with (
        ThreadPoolExecutor() as pool,
        small_engine(checkpoint("v3"), tp_size=4, max_running_requests=1) as engine,
    ):
        ranks = worker_ranks()
        requests = [pool.submit(engine.generate, **ENDLESS) for _ in range(2)]
        while engine.get_server_info()["internal_states"][0]["waiting"] != 1:
            time.sleep(0.01)
        ranks[2].kill()
        for request in requests:
            with pytest.raises(EngineError, match="rank 2 ended with status -9"):
                request.result()
        assert_all_end(ranks.values())


@pytest.mark.slow
@pytest.mark.parametrize("is_idle", [True, False])
def test_a_stopped_rank_is_named_after_the_watchdogs_timeout(checkpoint, is_idle):
    with running_server(checkpoint("v3"), "--tp", 2, "--watchdog-timeout", 5) as server:
        ranks = worker_ranks(server.process.pid)
        ranks[1].suspend()
        if not is_idle:
            assert "rank 1" in httpx.post(f"{server.url}/generate", json=ENDLESS, timeout=60).text
        assert server.process.wait(60) == 1 and "rank 1 did not answer for 5 s" in server.log
        assert_all_end(ranks.values())


@pytest.mark.slow
def test_the_others_leave_when_rank_0_has_stopped(checkpoint):
    with running_server(checkpoint("v3"), "--tp", 2, "--watchdog-timeout", 5) as server:
        httpx.post(f"{server.url}/generate", json=SHORT, timeout=60).raise_for_status()
        worker_rank = worker_ranks(server.process.pid)[1]
        worker_rank.parent().suspend()
        assert_all_end([worker_rank])
        assert "rank 0 did not answer for 5 s" in server.log


@pytest.mark.slow
def test_a_server_gives_one_ranks_bits_and_exits_when_an_idle_rank_dies(checkpoint):
    with small_engine(checkpoint("v3")) as engine:
        expected = scored_output(engine.generate(**SHORT))
    with running_server(checkpoint("v3"), "--tp", 2, "--enable-deterministic-inference") as server:
        processes = psutil.Process(server.process.pid).children(recursive=True)
        listening = [
            item.laddr.ip
            for process in processes
            for item in process.net_connections()
            if not item.raddr
        ]
        assert set(listening) == {"127.0.0.1"}
        headers = {"Content-Type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{server.url}/generate", json.dumps(SHORT).encode(), headers)
        ) as response:
            assert scored_output(json.load(response)) == expected
        worker_ranks(server.process.pid)[1].kill()
        assert server.process.wait(60) == 1 and "rank 1 ended with status -9" in server.log
        assert_all_end(processes)


@pytest.mark.slow
def test_no_rank_outlives_rank_0(checkpoint):
    with running_server(checkpoint("v3"), "--tp", 2) as server:
        worker_rank = worker_ranks(server.process.pid)[1]
        worker_rank.parent().kill()
        assert_all_end([worker_rank])


@pytest.mark.slow
def test_a_trainers_process_group_and_ctrl_c_leave_the_ranks_alone(checkpoint, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with small_engine(checkpoint("v3"), tp_size=2) as engine:
        first = scored_output(engine.generate(**SHORT))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
        worker_ranks()[1].send_signal(signal.SIGINT)
        assert scored_output(engine.generate(**SHORT)) == first
    assert not worker_ranks()


@pytest.mark.slow
def test_two_machines_give_one_ranks_bits_and_stop_together(checkpoint):
    folder = checkpoint("v3")
    port = free_port()
    own_flags = ["--chunked-prefill-size", "5", f"--port={port}"]
    with second_machine(folder, *own_flags, size=4) as (launcher, flags):
        with small_engine(folder, **flags) as engine:
            assert httpx.get(f"http://127.0.0.1:{port}/health").status_code == 200
            assert httpx.get(f"http://127.0.0.1:{port}/generate").status_code == 404
            launcher.terminate()  # as an orchestrator stops all machines at once
            assert (engine.fingerprint, bits(ask(engine, 3))) == unsharded(folder, tokens=3)
        assert launcher.wait(60) == 0, launcher.stderr.read()


@pytest.mark.slow
def test_an_update_that_one_machine_refuses_changes_no_rank(checkpoint, tmp_path, monkeypatch):
    folder = checkpoint("v3")
    other_checkpoint(folder, tmp_path / "new")
    with second_machine(folder) as (launcher, flags), small_engine(folder, **flags) as engine:
        first = scored_output(engine.generate(**SHORT))
        monkeypatch.setenv("HOME", str(tmp_path))  # only machine 0 finds the folder
        with pytest.raises(RequestError, match="rank 1: ~/new is not a folder"):
            engine.update_weights_from_disk("~/new")
        assert scored_output(engine.generate(**SHORT)) == first
        launcher.kill()
        with pytest.raises(EngineError):
            engine.generate(**ENDLESS)


@pytest.mark.parametrize("fault", ["config", "weights", "size"])
@pytest.mark.slow
def test_a_machine_that_cannot_serve_stops_the_start_and_says_why(fault, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("v3"), tmp_path / "copy")
    flags = []
    if fault == "config":
        folder = checkpoint("v3", rms_norm_eps=1e-3)
        cause = "fingerprints differ in model"
    elif fault == "weights":
        (folder / "model.safetensors").unlink()
        cause = "rank 1: .*model.safetensors is missing"
    else:
        flags = ["--tp", "4"]
        cause = "its --tp-size is 4, and rank 0's is 2"
    with second_machine(folder, *flags) as (launcher, first):
        with pytest.raises(StartupError, match=cause):
            small_engine(checkpoint("v3"), **first)
        assert launcher.wait(60) == 1
