"""DP attention with expert parallelism in real processes, as a user starts it."""

import json
import threading
import urllib.error
import urllib.request

import pytest

from deepseek_det import EngineError
from deepseek_det.engine.pipeline import Pipeline
from tests.helpers import running_server, small_engine

from .test_processes import ENDLESS, assert_all_end, second_machine, worker_ranks
from .workload import PROMPTS, ask, bits, unsharded

FLAGS = ["--tp", 2, "--dp", 2, "--ep", 2, "--enable-dp-attention", "--enable-dp-lm-head"]


class Http:
    def __init__(self, server):
        self.url = server.url

    def open(self, path, body=None):
        data = body and json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        return urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers))

    def read(self, path, body=None):
        with self.open(path, body) as response:
            return response.read().decode()

    def generate(self, **body):
        return json.loads(self.read("/generate", body))


def test_a_server_gives_one_ranks_bits_reports_each_group_and_ends_with_a_rank(checkpoint):
    folder = checkpoint("v3")
    with small_engine(folder) as engine:
        fingerprint = engine.fingerprint
        expected = bits(json.loads(json.dumps(ask(engine, 4))))
    more = ["--enable-deterministic-inference", "--enable-metrics", "--max-running-requests", 6]
    with running_server(folder, *FLAGS, *more) as server:
        http = Http(server)
        assert bits(ask(http, 4)) == expected
        info = json.loads(http.read("/server_info"))
        assert info["fingerprint"] == fingerprint and len(info["internal_states"]) == 2

        with http.open("/generate", ENDLESS | {"input_ids": PROMPTS[3:], "stream": True}) as stream:
            stream.readline()
            loads = json.loads(http.read("/get_load"))
            assert [load["dp_rank"] for load in loads] == [0, 1]
            assert sorted(load["num_reqs"] for load in loads) == [1, 2]
            (second,) = json.loads(http.read("/v1/loads?dp_rank=1"))["loads"]
            assert (second["dp_rank"], second["max_running_requests"]) == (1, 3)
            with pytest.raises(urllib.error.HTTPError, match="400"):
                http.read("/v1/loads?dp_rank=2")
            assert f'num_running_reqs{{model_name="{folder}"}} 3.0' in http.read("/metrics")
            http.read("/abort_request", {"abort_all": True})
            assert stream.read().count(b'"abort"') == 3

        ranks = worker_ranks(server.process.pid)
        ranks[1].kill()
        assert server.process.wait(60) == 1 and "rank 1 ended with status -9" in server.log
        assert_all_end(ranks.values())


@pytest.mark.slow
def test_requests_fail_even_if_it_is_rank_0_that_hangs(checkpoint, monkeypatch):
    released = threading.Event()
    layout = {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}
    with small_engine(checkpoint("v3"), watchdog_timeout=2.0, **layout) as engine:
        ranks = worker_ranks()
        monkeypatch.setattr(Pipeline, "step", lambda _: released.wait(100) and [])
        with pytest.raises(EngineError, match="timeout 2 s; the others wait for rank 0"):
            engine.generate(**ENDLESS)
        assert_all_end(ranks.values())
        released.set()


@pytest.mark.slow
def test_two_machines_give_one_ranks_bits(checkpoint):
    folder = checkpoint("v3")
    with second_machine(folder, size=4) as (launcher, flags):
        with small_engine(folder, attn_dp_size=2, ep_size=4, **flags) as engine:
            assert (engine.fingerprint, bits(ask(engine, 3))) == unsharded(folder, tokens=3)
        assert launcher.wait(60) == 0, launcher.stderr.read()
