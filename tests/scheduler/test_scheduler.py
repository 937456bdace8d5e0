"""The scheduler and the core without a model, so that a thousand schedules take seconds."""

import random
import sys
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from deepseek_det.cache.cone import LAST_LAYER_ALONE
from deepseek_det.distributed.parallel import Parallel
from deepseek_det.engine.core import Core
from deepseek_det.runner.model_runner import Pending
from deepseek_det.sampling.sites import Draws
from deepseek_det.scheduler.batch import StepResult
from deepseek_det_kernels.formats import IN_FLIGHT

from ..engine.driver import run
from ..helpers import changed, make_request, resolved_args
from ..speculation.drafters import script_drafts

VOCAB = 7


def next_token(tokens):
    return hash(tuple(tokens)) % VOCAB


def answer_to(request):
    tokens = []
    while len(tokens) < request.params.max_new_tokens and not set(tokens) & set(
        request.params.stop_token_ids
    ):
        tokens.append(next_token(request.prompt + tokens))
    return tokens


class PaperRunner:
    """Writes into each slot the tokens that its KV would depend on,
    and checks every slot that a step would read.
    """

    model = SimpleNamespace(
        parallel=Parallel(),
        device=torch.device("cpu"),
        config=SimpleNamespace(vocab_size=VOCAB),
    )

    pool = SimpleNamespace(page=1)
    cone = LAST_LAYER_ALONE

    def __init__(self, capacity):
        self.capacity = capacity
        self.kv = {}
        self.table = defaultdict(list)
        self.last_tokens = {}
        self.steps = []
        self.request_table = None  # the core's request table

    def agree(self, spans):
        return None

    def prepare(self, inputs, graph_key):
        spans = inputs.spans
        ids = [sequence.request.id for sequence in self.request_table.sequences[spans.table_rows]]
        self.steps.append(
            list(zip(ids, spans.positions.tolist(), spans.stops.tolist(), strict=True))
        )
        self.table.update({row: slots.tolist() for row, slots in inputs.prefixes})
        return SimpleNamespace(inputs=inputs)

    def forward(self, batch):
        """A token's hidden state is all the tokens that it has seen."""
        inputs = batch.inputs
        each = inputs.spans.each()
        columns = (each.table_rows, each.positions, inputs.slots, inputs.token_ids)
        hidden = []
        for row, position, slot, token in np.stack(columns, 1).tolist():
            table = self.table[row]
            assert 1 <= slot <= self.capacity and position <= len(table)
            token = self.last_tokens[row] if token == IN_FLIGHT else token
            hidden.append((*(self.kv[table[position - 1]] if position else ()), token))
            self.kv[slot] = hidden[-1]
            table[position:] = [slot]
        for row in inputs.spans.table_rows.tolist():
            seen = [self.kv[slot] for slot in self.table[row]]
            assert seen == [seen[-1][: index + 1] for index in range(len(seen))]
        return hidden if inputs.wanted is None else [hidden[i] for i in inputs.wanted.each().tokens]

    def sample(self, batch, hidden, masks):
        sites = batch.sites
        assert list(map(len, hidden)) == sites.positions.tolist()
        tokens = np.array([next_token(seen) for seen in hidden], int)
        self.last_tokens.update(zip(sites.table_rows.tolist(), tokens.tolist(), strict=True))
        draws = Draws(sites, tokens, tokens[:, None], logprobs=sites.positions[:, None])
        experts = np.array([len(self.kv[slot]) for slot in batch.expert_slots])
        return Pending(StepResult([draws] * bool(sites.size), experts), None)


def paper_core(capacity=1000, **flags):
    runner = PaperRunner(capacity)
    core = Core(resolved_args(**flags), runner, capacity)
    runner.request_table = core.scheduler.table
    return core


def steps(requests, arrivals=None, **flags):
    core = paper_core(**flags)
    run(core, requests, arrivals)
    return core.pipeline.runner.steps


def test_prompts_share_the_chunk_size_in_order_and_never_hold_up_a_decode():
    assert steps(
        [make_request(1, [1] * 3, 4), make_request(2, [2] * 6, 1), make_request(3, [3] * 2, 1)],
        chunked_prefill_size=4,
    ) == [
        [(1, 0, 3), (2, 0, 1)],
        [(1, 3, 4), (2, 1, 5)],
        [(1, 4, 5), (2, 5, 6), (3, 0, 2)],
        [(1, 5, 6)],
    ]


def test_no_request_overtakes_one_that_waits_for_slots_or_for_its_turn():
    requests = [make_request(1, [1] * 6, 2), make_request(2, [2] * 6, 1), make_request(3, [3], 1)]
    flags = {"disable_overlap_schedule": True}
    assert steps(requests, capacity=10, **flags) == [
        [(1, 0, 6)],
        [(1, 6, 7)],
        [(2, 0, 6), (3, 0, 1)],
    ]
    assert steps(requests, max_running_requests=1, **flags) == [
        [(1, 0, 6)],
        [(1, 6, 7)],
        [(2, 0, 6)],
        [(3, 0, 1)],
    ]


@pytest.mark.parametrize(("off", "starts"), [(False, [0, 4, 2]), (True, [0, 0, 0])])
def test_a_prefix_is_shared_within_one_step_up_to_the_first_logits_needed(off, starts):
    requests = [
        make_request(1, [1] * 5, 1),
        make_request(2, [1] * 5, 1),
        make_request(3, [1] * 5, 1, logprob_start=2),
    ]
    assert [start for _, start, _ in steps(requests, disable_radix_cache=off)[0]] == starts


def test_only_requests_with_one_salt_share_a_prefix():
    salts = ["a", "", "a", "b", ""]
    requests = [make_request(n, [1] * 5, 1, cache_salt=salt) for n, salt in enumerate(salts)]
    for arrivals in ([0] * 5, range(0, 15, 3)):
        outcomes = run(paper_core(), requests, arrivals).values()
        assert [outcome.cached_tokens for outcome in outcomes] == [0, 0, 4, 0, 4]


def test_the_newest_request_gives_way_and_resumes_before_later_ones():
    core = paper_core(10, max_running_requests=2)
    outcomes = run(
        core, [make_request(1, [1] * 2, 6), make_request(2, [2] * 2, 6), make_request(3, [3], 1)]
    )
    assert [outcome.retractions for outcome in outcomes.values()] == [0, 1, 0]
    assert core.pipeline.runner.steps[4:6] == [[(1, 5, 6)], [(1, 6, 7)]]
    # The start of what it had computed was still cached.
    assert core.pipeline.runner.steps[6][0] == (2, 3, 5)


def test_drafts_are_computed_at_once_and_kept_as_far_as_they_hold():
    request = make_request(1, [1, 2, 3], 8)
    answer = answer_to(request)
    spoilt = [*answer[:2], (answer[2] + 1) % VOCAB, *answer[3:]]
    assert steps([changed(request, drafts=answer)]) == [[(1, 0, 10)]]
    assert steps([changed(request, drafts=spoilt)])[:3] == [[(1, 0, 10)], [(1, 5, 6)], [(1, 6, 7)]]
    for drafts, length in ((spoilt, 3), (answer[:4], 5), ([], 1), (answer, 8)):
        outcome = run(paper_core(), [changed(request, drafts=drafts, ends_with_drafts=True)])[1]
        assert outcome.tokens == answer[:length]


def random_request(draw, number):
    request = make_request(
        number,
        draw.choices([0, 0, 0, 1], k=draw.randint(1, 12)),
        draw.randrange(10),
        return_logprob=True,
        logprob_start=draw.choice([-1, -1, 0, 3]),
        stop_token_ids=draw.choice([[], [], [2]]),
        incremental=draw.random() < 0.5,
        return_routed_experts=draw.random() < 0.3,
        cache_salt=draw.choice(["", "", "tenant"]),
    )
    unstopped = answer_to(changed(request, stop_token_ids=[], max_new_tokens=12))
    drafts = unstopped[: draw.randrange(13)] + draw.choices(range(VOCAB), k=draw.randrange(4))
    return changed(request, drafts=draw.choice([None, None, drafts]))


def test_any_schedule_reads_the_right_slots_reports_each_position_once_and_leaks_nothing():
    seen = Counter()
    for seed in range(1000):
        draw = random.Random(seed)
        requests = [random_request(draw, number) for number in range(draw.randint(1, 8))]
        longest = max(len(request.prompt) + request.params.max_new_tokens for request in requests)
        core = paper_core(
            longest + draw.choice([0, 0, 5, 40]),
            chunked_prefill_size=draw.choice([-1, 1, 3, 8]),
            max_running_requests=draw.choice([1, 3, 8]),
            disable_radix_cache=draw.random() < 0.2,
            disable_overlap_schedule=draw.random() < 0.3,
            speculative_algorithm=draw.choice([None, "NGRAM"]),
            speculative_num_steps=3,
        )
        if core.pipeline.speculator:
            script_drafts(core, draw, {own.id: answer_to(own) for own in requests}, VOCAB)
        aborts = {request.id: draw.randrange(25) for request in requests[:2]}
        outcomes = run(core, requests, [draw.randrange(8) for _ in requests], aborts)
        for request in requests:
            outcome = outcomes[request.id]
            prompt = len(request.prompt)
            start = request.params.logprob_start
            tokens = answer_to(request)
            positions = list(
                range(prompt if start < 0 else min(start + 1, prompt), prompt + len(tokens))
            )
            computed = prompt + max(len(tokens) - 1, 0) if request.return_routed_experts else 0
            expected = [tokens, positions, list(range(1, computed + 1))]
            scored = [item.logprob for item in outcome.inputs + outcome.outputs]
            found = [outcome.tokens, scored, outcome.experts]
            if outcome.finish == "abort":
                expected = [whole[: len(part)] for whole, part in zip(expected, found, strict=True)]
            assert found == expected, seed
            seen.update(
                [outcome.finish],
                hits=outcome.cached_tokens,
                preemptions=outcome.retractions,
                accepted=outcome.accepted,
                rejected=outcome.proposed - outcome.accepted,
            )
    assert len(seen) == 7 and min(seen.values()) > 100, seen


def lines_in_20_steps(running, waiting, new_tokens):
    """How many lines of the engine's Python run."""
    core = paper_core(running * (new_tokens + 6), max_running_requests=running)
    requests = range(running * 3 + waiting)
    core.step([make_request(number, [number, 1, 2], new_tokens) for number in requests])
    lines = Counter()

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
    return lines["line"]


def test_a_decode_step_runs_the_same_lines_whatever_its_batch():
    assert (
        lines_in_20_steps(500, 10, new_tokens=30) == lines_in_20_steps(2, 10, new_tokens=30) > 500
    )


def test_joining_and_leaving_grow_no_faster_than_the_batch_and_not_with_the_queue():
    lines = lines_in_20_steps(100, 10_000, new_tokens=10)
    assert lines_in_20_steps(1000, 10_000, new_tokens=10) / 10 <= lines
    assert lines_in_20_steps(100, 10, new_tokens=10) == lines


def test_without_chunking_only_a_very_long_prompt_is_cut():
    scheduler = paper_core(10**5, disable_radix_cache=True).scheduler
    for number, length in enumerate((20000, 40000)):
        scheduler.add(make_request(number, [1] * length, 1))
    stops = [scheduler.schedule(scheduler.reserve()).inputs.spans.stops.tolist() for _ in range(3)]
    assert stops == [[20000], [32768], [40000]]
