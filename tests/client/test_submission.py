import asyncio
from types import SimpleNamespace

from deepseek_det.client.submission import Submission
from deepseek_det.generation.generation import Generation
from deepseek_det.generation.protocol import Sampling
from deepseek_det.generation.request_output import RequestOutput
from deepseek_det.scheduler.request import OutputDelta


def test_a_write_that_must_wait_is_finished_by_the_reader_before_any_other(make_builder):
    generation = Generation(prompt=[2], prompt_field="", sampling=Sampling(), rid="", stream=True)
    output = RequestOutput(make_builder().samples([generation])[0], 0, None)
    renderer = SimpleNamespace(cost=lambda update: 1, events=lambda update: update.token_ids)
    written = []

    async def run():
        has_room = asyncio.Event()
        submission = Submission([output], lambda outputs: None, lambda output: asyncio.sleep(0))

        async def write(events):
            await has_room.wait()
            written.extend(events)

        async def read():
            async for events in submission.stream(renderer, list, write):
                written.extend(events)

        async def draw(token, finish=None):
            for _ in range(5):
                await asyncio.sleep(0)
            output.apply(OutputDelta(0, [token], finish=finish))
            submission.put(output, coalesces=False)
            submission.wake()

        reader = asyncio.create_task(read())
        has_room.set()
        await draw(1)
        assert written == [[1]]  # without the reader's turn
        has_room.clear()
        for token in (2, 3, 4):
            await draw(token)
        assert written == [[1]]
        has_room.set()
        await draw(5, "length")
        await reader

    asyncio.run(run())
    assert written == [[1], [2], [3, 4], [5]]
