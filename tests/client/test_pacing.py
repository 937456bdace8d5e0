import asyncio

import pytest

from deepseek_det.client import pacing
from deepseek_det.client.pacing import MESSAGE_IDS, STEPS_IN_A_WRITE, EventQueue, as_messages
from deepseek_det.generation.offload import LOOP_COST, body_cost
from deepseek_det.scheduler.request import OutputDelta

from ..helpers import make_request


def handled(steps):
    """Whether each step merges, and the releases, when all the steps arrive at once."""

    async def run():
        log = []
        queue = EventQueue(lambda step, pace: log.append((step, pace)), lambda: log.append("out"))
        for step in steps:
            queue.put([step])
        for _ in range(2 * len(steps)):
            await asyncio.sleep(0)
        return log

    return asyncio.run(run())


def test_steps_that_wait_share_a_write_and_none_is_merged():
    last = STEPS_IN_A_WRITE
    held = [(step, False) for step in range(1, last + 1)]
    expected = [(0, False), "out", *held, "out", (last + 1, False), "out"]
    assert handled(range(last + 2)) == expected


@pytest.mark.parametrize("bound", ["EVENTS_BEHIND", "SECONDS_BEHIND"])
def test_a_backlog_beyond_a_bound_is_merged(bound, monkeypatch):
    monkeypatch.setattr(pacing, bound, -1)
    assert handled(range(50)) == [(0, True), "out", *((step, True) for step in range(1, 50)), "out"]


def test_waiting_deltas_are_grouped_by_request_but_pass_no_other_event():
    steps = ["first", *(OutputDelta(token % 2, [token]) for token in range(4)), "reply"]
    steps.append(OutputDelta(0, [4]))
    events = [item[0] for item in handled(steps) if item != "out"]
    assert events == [steps[place] for place in (0, 1, 3, 2, 4, 5, 6)]


def test_only_a_huge_batch_goes_in_several_messages():
    small = [make_request(number, [2] * 100, 1) for number in range(500)]
    huge = [make_request(number, [2] * (MESSAGE_IDS // 2), 1) for number in range(5)]
    assert list(as_messages(small)) == [small]
    assert list(as_messages(huge)) == [huge[:2], huge[2:4], huge[4:]]


def test_only_a_small_body_with_few_answers_is_parsed_on_the_loop():
    light = [{"text": "a" * 1000}, {"prompt": [2] * 8000, "n": 4}, {"messages": [{"content": "a"}]}]
    heavy = [
        {"text": "a" * 10**4},
        {"input_ids": [2] * 10**5},
        {"prompt": ["a", "b"]},
        {"text": "a", "sampling_params": {"n": 4096.0}},
        {"messages": [{"content": [{"text": "a" * 10**4}]}]},
    ]
    assert max(map(body_cost, light)) <= LOOP_COST < min(map(body_cost, heavy))
