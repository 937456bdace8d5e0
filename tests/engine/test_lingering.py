"""When the core waits for newcomers before it schedules, on a clock of the test's own."""

from types import SimpleNamespace

import pytest

from deepseek_det.engine import pipeline
from deepseek_det.runner.model_runner import Pending

from ..helpers import make_request, random_prompt
from .driver import Bench

STEP_SECONDS = 0.05


@pytest.fixture
def sleeps(monkeypatch):
    """As if the device ended a step every STEP_SECONDS, and the host took no time."""
    clock = SimpleNamespace(now=0.0, steps=0, sleeps=[])

    def sleep(seconds):
        clock.sleeps.append(seconds)
        clock.now += seconds

    def wait(pending):
        clock.steps += 1
        clock.now = max(clock.now, clock.steps * STEP_SECONDS)
        return pending.value

    time = SimpleNamespace(perf_counter=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(pipeline, "time", time)
    monkeypatch.setattr(Pending, "wait", wait)
    return clock.sleeps


@pytest.mark.parametrize("has_queue", [False, True])
def test_it_waits_out_most_of_a_step_unless_a_request_is_queued(checkpoint, sleeps, has_queue):
    core = Bench(checkpoint("v2"), "cpu").core(max_running_requests=1)
    core.step([make_request(number, random_prompt(5), 20) for number in range(1 + has_queue)])
    for _ in range(12):
        core.pipeline.wait_for_arrivals()
        core.step([])
    assert bool(sleeps) != has_queue
    assert all(STEP_SECONDS / 2 < seconds < STEP_SECONDS for seconds in sleeps)
