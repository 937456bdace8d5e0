import asyncio

from deepseek_det.frontend.batching import is_light
from deepseek_det.frontend.pacing import MESSAGE_IDS, STEPS_BEHIND, EventQueue, as_messages

from ..helpers import make_request


def seen_by_a_stream(steps):
    """What a waiting task finds each time that it wakes, when all the steps arrive at once."""

    async def run():
        new = []
        arrived = asyncio.Event()
        queue = EventQueue(lambda event: (new.append(event), arrived.set()))
        for step in range(steps):
            asyncio.get_running_loop().call_soon(queue.put, [step])
        seen = []
        while sum(map(len, seen)) < steps:
            await arrived.wait()
            arrived.clear()
            seen.append(new.copy())
            new.clear()
        return seen

    return asyncio.run(run())


def test_a_stream_sees_each_step_alone_unless_the_loop_is_far_behind():
    assert seen_by_a_stream(STEPS_BEHIND) == [[step] for step in range(STEPS_BEHIND)]
    assert seen_by_a_stream(100) == [[0], list(range(1, 100))]


def test_only_a_huge_batch_goes_in_several_messages():
    small = [make_request(number, [2] * 100, 1) for number in range(500)]
    huge = [make_request(number, [2] * (MESSAGE_IDS // 2), 1) for number in range(5)]
    assert list(as_messages(small)) == [small]
    assert list(as_messages(huge)) == [huge[:2], huge[2:4], huge[4:]]


def test_only_a_small_body_with_few_answers_is_parsed_on_the_loop():
    light = [{"text": "a" * 1000}, {"prompt": [2] * 500, "n": 4}, {"messages": [{"content": "a"}]}]
    heavy = [
        {"text": "a" * 10**4},
        {"input_ids": [2] * 10**4},
        {"prompt": ["a", "b"]},
        {"text": "a", "sampling_params": {"n": 4096.0}},
        {"messages": [{"content": [{"text": "a" * 10**4}]}]},
    ]
    assert all(map(is_light, light)) and not any(map(is_light, heavy))
