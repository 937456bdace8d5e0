"""`Engine` as a Python object: calls, streams, coroutines, threads and shutdown."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deepseek_det import Engine, EngineError, RequestError, StartupError
from tests.helpers import child_environment, random_prompt, scored_output, small_engine

PROMPTS = [random_prompt(length) for length in (3, 9, 20, 41)]
OPTIONS = {
    "sampling_params": {"max_new_tokens": 6, "temperature": 1.0, "ignore_eos": True},
    "return_logprob": True,
}
ENDLESS = {"input_ids": PROMPTS[0], "sampling_params": {"max_new_tokens": 5000, "ignore_eos": True}}


@pytest.fixture(scope="module")
def engine(checkpoint):
    with small_engine(checkpoint("v3")) as engine:
        yield engine


@pytest.fixture(scope="module")
def alone(engine):
    return [scored_output(engine.generate(input_ids=prompt, **OPTIONS)) for prompt in PROMPTS]


def wait_for(engine, **expected):
    deadline = time.monotonic() + 20  # far less than ENDLESS takes
    while not expected.items() <= engine.get_server_info()["internal_states"][0].items():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_batch_is_answered_in_order(engine, alone):
    assert [
        scored_output(result) for result in engine.generate(input_ids=PROMPTS, **OPTIONS)
    ] == alone


def test_a_stream_grows_into_the_plain_answer(engine):
    whole = engine.generate("Hello", **OPTIONS)
    events = list(engine.generate("Hello", stream=True, **OPTIONS))
    assert all(
        whole["output_ids"][: len(event["output_ids"])] == event["output_ids"] for event in events
    )
    assert [bool(event["meta_info"]["finish_reason"]) for event in events] == [False] * (
        len(events) - 1
    ) + [True]
    assert (events[-1]["text"], scored_output(events[-1])) == (whole["text"], scored_output(whole))


def test_a_streamed_batch_says_whose_each_event_is(engine, alone):
    last = {
        event["index"]: event
        for event in engine.generate(input_ids=PROMPTS, stream=True, **OPTIONS)
    }
    assert [scored_output(last[index]) for index in range(len(PROMPTS))] == alone


def test_threads_get_the_answers_that_they_would_alone(engine, alone):
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(
            lambda prompt: scored_output(engine.generate(input_ids=prompt, **OPTIONS)), PROMPTS * 2
        )
        assert list(found) == alone * 2


def test_any_event_loop_can_ask(engine, alone):
    async def streamed(prompt):
        return [
            event
            async for event in await engine.async_generate(input_ids=prompt, stream=True, **OPTIONS)
        ][-1]

    async def ask_all(ask):
        return [scored_output(result) for result in await asyncio.gather(*map(ask, PROMPTS))]

    assert (
        asyncio.run(ask_all(lambda prompt: engine.async_generate(input_ids=prompt, **OPTIONS)))
        == alone
    )
    assert asyncio.run(ask_all(streamed)) == alone


def test_an_abandoned_stream_is_aborted(engine):
    stream = engine.generate(**ENDLESS, stream=True)
    next(stream)
    with pytest.raises(RequestError, match="not flushed"):
        engine.flush_cache()
    del stream
    wait_for(engine, running=0, waiting=0)


def test_a_cancelled_coroutine_is_aborted(engine):
    async def give_up():
        task = asyncio.create_task(engine.async_generate(**ENDLESS))
        await asyncio.to_thread(wait_for, engine, running=1)
        task.cancel()

    asyncio.run(give_up())
    wait_for(engine, running=0, waiting=0)


def test_a_bad_call_raises_and_the_engine_goes_on(engine, alone):
    with pytest.raises(RequestError, match="temperature"):
        engine.generate("Hello", {"temperature": -1}, stream=True)
    with pytest.raises(TypeError, match="return_logprobs"):
        engine.generate("Hello", return_logprobs=True)
    assert scored_output(engine.generate(input_ids=PROMPTS[0], **OPTIONS)) == alone[0]


def test_a_failed_start_names_its_cause_and_leaves_no_thread(checkpoint, tmp_path):
    threads = set(threading.enumerate())
    with pytest.raises(StartupError, match="unknown argument max_tokens"):
        Engine(checkpoint("v3"), max_tokens=5)
    with pytest.raises(StartupError, match="config.json"):
        Engine(tmp_path)
    assert set(threading.enumerate()) <= threads


def test_shutdown_fails_what_is_unfinished_and_leaves_no_thread(checkpoint):
    threads = set(threading.enumerate())
    engine = small_engine(checkpoint("v3"))
    engine.generate("Long enough to be parsed on another thread. " * 100, {"max_new_tokens": 0})
    stream = engine.generate(**ENDLESS, stream=True)
    next(stream)
    with ThreadPoolExecutor() as pool:
        request = pool.submit(engine.generate, **ENDLESS)
        wait_for(engine, running=2)
        pause = pool.submit(engine.pause_generation, "drain")
        for stopped in [pool.submit(engine.shutdown) for _ in range(3)]:
            stopped.result()
        for call in (
            request.result,
            pause.result,
            lambda: list(stream),
            lambda: engine.generate("Hello"),
        ):
            with pytest.raises(EngineError, match="shut down"):
                call()
    assert set(threading.enumerate()) <= threads


def test_calls_that_race_with_a_shutdown_never_hang(checkpoint):
    def ask_until_refused(engine):
        with pytest.raises(EngineError, match="shut down"):
            while True:
                engine.get_server_info()

    for _ in range(3):
        with ThreadPoolExecutor(8) as pool:
            with small_engine(checkpoint("v3")) as engine:
                callers = [pool.submit(ask_until_refused, engine) for _ in range(8)]
                time.sleep(0.05)
            for caller in callers:
                caller.result()


@pytest.mark.slow
def test_a_script_needs_no_web_framework_no_main_guard_and_no_shutdown(checkpoint):
    script = f"""
import sys
sys.modules.update(fastapi=None, aiohttp=None, uvicorn=None)
from deepseek_det import Engine
engine = Engine({str(checkpoint("v3"))!r}, device="cpu", tp_size=2)
print(len(engine.generate("Hello", {{"max_new_tokens": 3, "ignore_eos": True}})["output_ids"]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=child_environment()
    )
    assert (done.returncode, done.stdout) == (0, "3\n"), done.stderr
    assert "Traceback" not in done.stderr
