"""Replicas behind the real sglang-router.

It is installed from PyPI, unless SGLANG_ROUTER_PYTHON already has it.
"""

import contextlib
import os
import signal
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from deepseek_det.errors import RemoteError
from deepseek_det.tools.checker.probe import output_sample
from deepseek_det.tools.checker.prompts import SETTINGS, long_text
from deepseek_det.tools.remote import Remote
from tests.helpers import free_port, python_with, running_server
from tests.tools.conftest import DETERMINISTIC

pytestmark = pytest.mark.slow

BODIES = [
    {
        "text": long_text(20 + 7 * index),
        "sampling_params": settings
        | {"sampling_seed": index, "max_new_tokens": 24, "ignore_eos": True},
        "return_logprob": True,
    }
    for index, settings in enumerate(4 * list(SETTINGS.values()))
]


@pytest.fixture(scope="module")
def router_python(tmp_path_factory):
    if "SGLANG_ROUTER_PYTHON" in os.environ:
        return os.environ["SGLANG_ROUTER_PYTHON"]
    return python_with(tmp_path_factory.mktemp("router"), ["sglang-router==0.3.2"])


def wait_until(condition):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if condition():
                return
        time.sleep(0.02)
    pytest.fail("timed out")


@contextlib.contextmanager
def running_router(python, workers, *flags):
    port = free_port()
    command = [
        python,
        "-m",
        "sglang_router.launch_router",
        "--worker-urls",
        *(worker.url for worker in workers),
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
        "--log-level",
        "error",
        *flags,
    ]

    def has_every_worker():
        assert process.poll() is None
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/readiness", timeout=5) as reply:
            return f'"healthy_workers":{len(workers)}' in reply.read().decode()

    with subprocess.Popen(list(map(str, command))) as process:
        try:
            wait_until(has_every_worker)
            yield Remote(f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def test_the_checker_passes_through_the_router(command, router_python, server, checkpoint):
    quick = (
        "--separate-requests",
        "--n-trials",
        4,
        "--max-new-tokens",
        5,
        "--prefix-lengths",
        1,
        31,
        100,
    )
    with running_server(checkpoint("v3"), *DETERMINISTIC) as second:
        with running_router(router_python, [server, second], "--policy", "round_robin") as router:
            for mode in ("single", "prefix", "mixed", "p_vs_d"):
                status, output = command("check", router.url, "--test-mode", mode, *quick)
                assert status == 0, output
        assert "Prefill batch" in second.log


@pytest.mark.filterwarnings("ignore:deprecated")  # its word for /v1/completions
def test_openais_routes_give_the_same_answers_through_the_router(router_python, server):
    def answers(url):
        common = {"model": "any", "max_tokens": 8, "seed": 7, "temperature": 1.0}
        chat = {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, **common}
        with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
            chunks = client.chat.completions.create(stream=True, **chat)
            streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
            text = client.completions.create(prompt="Hello", logprobs=1, **common)
            return streamed, text.choices, client.chat.completions.create(**chat).choices

    with running_router(router_python, [server]) as router:
        assert answers(router.url) == answers(server.url)


def test_the_router_drops_and_refuses_what_the_docs_say(router_python, server):
    def status(body):
        with pytest.raises(RemoteError) as refusal:
            router.generate(body)
        return refusal.value.status

    plain = BODIES[1]
    dropped = plain | {"logprob_temperature": 2.0, "return_routed_experts": True}
    dropped["sampling_params"] = plain["sampling_params"] | {
        "logit_bias": {"300": 100},
        "sample_index": 3,
    }
    with running_router(router_python, [server]) as router:
        assert output_sample(router.generate(dropped)[0]) == output_sample(
            Remote(server.url).generate(plain)[0]
        )
        assert (
            status({"text": ["a", "b"]})
            == status({"text": "a", "sampling_params": {"sampling_seed": -1}})
            == 422
        )
        for route in ("abort_request", "update_weights_from_disk"):
            with pytest.raises(OSError, match="404"):
                urllib.request.urlopen(f"{router.url}/{route}", b"{}")


@pytest.mark.parametrize("router_retries", [True, False])
def test_answers_keep_their_bits_when_a_worker_is_killed(
    router_python, server, checkpoint, router_retries
):
    expected = [output_sample(Remote(server.url).generate(body)[0]) for body in BODIES]

    def ask(body):
        with contextlib.suppress(RemoteError):
            return output_sample(router.generate(body)[0])

    flags = ("--policy", "round_robin", *(() if router_retries else ("--disable-retries",)))
    with (
        running_server(checkpoint("v3"), *DETERMINISTIC, "--max-running-requests", 2) as doomed,
        running_server(checkpoint("v3"), *DETERMINISTIC, "--chunked-prefill-size", 41) as survivor,
        running_router(router_python, [doomed, survivor], *flags) as router,
        ThreadPoolExecutor(len(BODIES)) as pool,
    ):
        futures = [pool.submit(ask, body) for body in BODIES]

        def is_midway():
            load = Remote(doomed.url).info("server_info")["internal_states"][0]
            # It has answered some, and holds others.
            return "Decode batch" in doomed.log and load["waiting"]

        wait_until(is_midway)
        os.killpg(doomed.process.pid, signal.SIGKILL)
        found = [future.result() for future in futures]
        failed = [index for index, sample in enumerate(found) if sample is None]
        assert len(failed) < len(BODIES) // 2 and (router_retries or failed)
        for index in failed:
            found[index] = next(filter(None, (ask(BODIES[index]) for _ in range(20))), None)
    assert found == expected
