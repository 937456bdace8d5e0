"""The scheduler and the core without a model, so that a thousand schedules take seconds."""

import random
import sys
from collections import Counter, defaultdict

import pytest
import torch

from deepseek_det.engine.core import Core
from deepseek_det.engine.messages import Job
from deepseek_det.engine.radix_cache import RadixCache
from deepseek_det.engine.request import IN_FLIGHT, Request
from deepseek_det.engine.runner import Launched
from deepseek_det.engine.sampler import Row, Sampled
from deepseek_det.engine.scheduler import Scheduler
from deepseek_det.server_args import ServerArgs

from .driver import run


def next_token(tokens):
    return hash(tuple(tokens)) % 7


class PaperRunner:
    """Writes into each slot the tokens that its KV would depend on, and checks every slot that a step would read."""

    model = None

    def __init__(self, capacity):
        self.capacity, self.pool, self.table, self.last_tokens, self.steps = capacity, {}, defaultdict(list), {}, []

    def launch(self, batch):
        self.steps.append([(chunk.request.job.id, chunk.start, chunk.stop) for chunk in batch.chunks])
        self.table.update({row: list(cached) for row, cached in batch.prefixes})
        for request, start, stop, _ in batch.chunks:
            table, ids = self.table[request.table_row], request.tokens[start:stop] or [IN_FLIGHT]
            assert len(table) == start
            for slot, token in zip(request.slots[start:stop], ids, strict=True):
                assert 1 <= slot <= self.capacity
                token = self.last_tokens[request.table_row] if token == IN_FLIGHT else token
                self.pool[slot] = (*(self.pool[table[-1]] if table else ()), token)
                table.append(slot)
        rows, tokens = [], []
        for request, _, _, logits in batch.chunks:
            seen = [self.pool[slot] for slot in self.table[request.table_row]]
            assert seen == [seen[-1][: index + 1] for index in range(len(seen))]
            for position in logits:
                rows.append(Row(request, position + 1))
                tokens.append(next_token(seen[position]))
                self.last_tokens[request.table_row] = tokens[-1]
        ids, positions = torch.tensor(tokens)[:, None], torch.tensor([row.position for row in rows])[:, None]
        return Launched(batch, [Sampled(rows, ids[:, 0], ids, positions, 0)], [], False, None)  # a score is a position


def paper_core(capacity=1000, **flags):
    args = ServerArgs("unused", **{"max_running_requests": 8, "chunked_prefill_size": -1} | flags)
    return Core(args, PaperRunner(capacity), capacity)


def steps(jobs, arrivals=None, **flags):
    core = paper_core(**flags)
    run(core, jobs, arrivals)
    return core.runner.steps


def test_prompts_share_the_chunk_size_in_order_and_never_hold_up_a_decode():
    assert steps([Job(1, [1] * 3, 4), Job(2, [2] * 6, 1), Job(3, [3] * 2, 1)], chunked_prefill_size=4) == [
        [(1, 0, 3), (2, 0, 1)], [(1, 3, 4), (2, 1, 5)], [(1, 4, 5), (2, 5, 6), (3, 0, 2)], [(1, 5, 6)]
    ]  # fmt: skip


def test_no_request_overtakes_one_that_waits_for_slots_or_for_its_turn():
    jobs, flags = [Job(1, [1] * 6, 2), Job(2, [2] * 6, 1), Job(3, [3], 1)], {"disable_overlap_schedule": True}
    assert steps(jobs, capacity=10, **flags) == [[(1, 0, 6)], [(1, 6, 7)], [(2, 0, 6), (3, 0, 1)]]
    assert steps(jobs, max_running_requests=1, **flags) == [[(1, 0, 6)], [(1, 6, 7)], [(2, 0, 6)], [(3, 0, 1)]]


@pytest.mark.parametrize(("off", "starts"), [(False, [0, 4, 2]), (True, [0, 0, 0])])
def test_a_prefix_is_shared_within_one_step_up_to_the_first_logits_needed(off, starts):
    jobs = [Job(1, [1] * 5, 1), Job(2, [1] * 5, 1), Job(3, [1] * 5, 1, logprob_start=2)]
    assert [start for _, start, _ in steps(jobs, disable_radix_cache=off)[0]] == starts


def test_the_newest_request_gives_way_and_resumes_before_later_ones():
    core = paper_core(10, max_running_requests=2)
    outcomes = run(core, [Job(1, [1] * 2, 6), Job(2, [2] * 2, 6), Job(3, [3], 1)])
    assert [outcome.retractions for outcome in outcomes.values()] == [0, 1, 0]
    assert core.runner.steps[4:6] == [[(1, 5, 6)], [(1, 6, 7)]]
    assert core.runner.steps[6][0] == (2, 3, 6)  # the start of what it had computed was still cached


def test_any_schedule_reads_the_right_slots_reports_each_position_once_and_leaks_nothing():
    seen = Counter()
    for seed in range(1000):
        draw = random.Random(seed)
        jobs = [
            Job(
                number, draw.choices([0, 0, 0, 1], k=draw.randint(1, 12)), draw.randrange(10), return_logprob=True,
                logprob_start=draw.choice([-1, -1, 0, 3]), stop_token_ids=draw.choice([[], [], [2]]),
                incremental=draw.random() < 0.5,
            )
            for number in range(draw.randint(1, 8))
        ]  # fmt: skip
        core = paper_core(
            max(len(job.prompt) + job.max_new_tokens for job in jobs) + draw.choice([0, 0, 5, 40]),
            chunked_prefill_size=draw.choice([-1, 1, 3, 8]), max_running_requests=draw.choice([1, 3, 8]),
            disable_radix_cache=draw.random() < 0.2, disable_overlap_schedule=draw.random() < 0.3,
        )  # fmt: skip
        aborts = {job.id: draw.randrange(25) for job in jobs[:2]}
        for job, outcome in zip(jobs, run(core, jobs, [draw.randrange(8) for _ in jobs], aborts).values(), strict=True):
            expected = []
            while len(expected) < job.max_new_tokens and not set(expected) & set(job.stop_token_ids):
                expected.append(next_token(job.prompt + expected))
            first = len(job.prompt) if job.logprob_start < 0 else min(job.logprob_start + 1, len(job.prompt))
            positions = list(range(first, len(job.prompt) + len(expected)))
            scored = [score[0] for score in outcome.inputs + outcome.outputs]
            if outcome.finish == "abort":
                expected, positions = expected[: len(outcome.tokens)], positions[: len(scored)]
            assert (outcome.tokens, scored) == (expected, positions), seed
            seen.update([outcome.finish], hits=outcome.cached_tokens, preemptions=outcome.retractions)
    assert all(seen[event] > 100 for event in ("stop", "length", "abort", "hits", "preemptions")), seen


def lines_per_request(running, waiting):
    """The engine's lines of Python that run in 20 steps, in which every request is replaced twice."""
    capacity, lines = running * 16, Counter()
    core = Core(ServerArgs("none", max_running_requests=running), PaperRunner(capacity), capacity)
    core.step([Job(number, [number, 1, 2], 10) for number in range(running * 3 + waiting)])

    def trace(frame, event, _):
        lines[event] += 1
        return trace if frame.f_globals["__name__"].startswith("deepseek_det.") else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for _ in range(20):
            core.step([])
    finally:
        sys.settrace(before)
    return lines["line"] / running


def test_a_steps_work_grows_no_faster_than_its_batch_and_not_with_the_queue():
    assert lines_per_request(1000, 10_000) <= lines_per_request(100, 10_000) == lines_per_request(100, 10) > 500


def test_without_chunking_only_a_very_long_prompt_is_cut():
    scheduler = Scheduler(RadixCache(10**5, enabled=False), 2, -1)
    for number, length in enumerate((20000, 40000)):
        scheduler.add(Request(Job(number, [1] * length, 1)))
    assert [chunk.stop for _ in range(3) for chunk in scheduler.schedule().chunks] == [20000, 32768, 40000]
