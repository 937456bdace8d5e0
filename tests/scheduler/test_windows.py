"""Window pages, against a device that only notes which prefix each row was written for."""

import random
from collections import Counter

import numpy as np
import pytest

from deepseek_det.cache import windows
from deepseek_det.cache.manager import CacheManager
from deepseek_det.sampling.sites import Draws
from deepseek_det.scheduler.batch import Drafts, StepResult
from deepseek_det.scheduler.commit import commit
from deepseek_det.scheduler.request_table import RequestTable
from deepseek_det.scheduler.scheduler import Scheduler
from deepseek_det_kernels.compressed_format import SHORT_RUN
from deepseek_det_kernels.formats import IN_FLIGHT

from ..helpers import changed, make_request

PAGE = 8
VOCAB = 50


def answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(hash(tuple(tokens)) % VOCAB)
    return tokens[len(prompt) :]


class Machine:
    def __init__(self, capacity, rows, chunk_size, overlap=False):
        table = RequestTable(rows, capacity, VOCAB)
        self.scheduler = Scheduler(CacheManager(capacity, PAGE, rows), table, chunk_size)
        self.overlap = overlap
        self.slots = np.zeros((rows + 1, capacity), int)
        self.pool = {}  # by slot, and by window page and offset: the tokens so far
        self.last_draws = {}
        self.furthest = {}  # by row: the stop of its last run
        self.in_flight = None
        self.deltas = {}

    def forward(self, batch):
        inputs = batch.inputs
        for row, slots in inputs.prefixes:
            self.slots[row, : len(slots)] = slots
            self.furthest[row] = 0
        for row, start, stop in zip(*inputs.spans[:1:-1], inputs.spans.stops, strict=True):
            assert self.furthest[row] - start < SHORT_RUN, "taken back too far"
            self.furthest[row] = stop
        each = inputs.spans.each()
        prefixes = []
        for token, _, position, row in zip(*each, strict=True):
            slot = self.slots[row, position] = inputs.slots[token]
            assert (slot - 1) % PAGE == position % PAGE
            token_id = inputs.token_ids[token]
            token_id = self.last_draws[row] if token_id == IN_FLIGHT else int(token_id)
            prefix = (*(self.pool[self.slots[row, position - 1]] if position else ()), token_id)
            self.pool[slot] = self.pool[inputs.window_pages[token, 0], position % PAGE] = prefix
            prefixes.append(prefix)
        for token, _, position, row in zip(*each, strict=True):
            for earlier in range(max(position // PAGE - 1, 0) * PAGE, position + 1):
                page = inputs.window_pages[token, position // PAGE - earlier // PAGE]
                expected = prefixes[token][: earlier + 1]
                assert self.pool.get((page, earlier % PAGE)) == expected, "another's window"
                assert self.pool[self.slots[row, earlier]] == expected
        logits = batch.logits.each()
        draws = [hash(prefixes[token]) % VOCAB for token in logits.tokens]
        self.last_draws |= dict(zip(logits.table_rows, draws, strict=True))
        return StepResult([Draws(batch.sites, np.array(draws, np.int32))] if draws else [], None)

    def commit(self):
        if self.in_flight:
            for delta in commit(self.scheduler, *self.in_flight).deltas:
                self.deltas[delta.id] = delta
        self.in_flight = None

    def step(self, draft_length=0, propose=None):
        reserved = self.scheduler.reserve(draft_length)
        drafts = propose(reserved.decodes, reserved.room) if reserved.room.any() else None
        batch = self.scheduler.schedule(reserved, drafts)
        launched = batch and (batch, self.forward(batch))
        self.commit()
        self.in_flight = launched
        if not self.overlap:
            self.commit()

    def serve(self, prompt, count=2):
        self.scheduler.add(make_request(0, prompt, count))
        while self.scheduler.waiting or self.scheduler.running:
            self.step()
        return self.deltas[0]


@pytest.fixture
def few_window_pages(monkeypatch):
    for module in ("cache.windows", "scheduler.scheduler"):
        monkeypatch.setattr(f"deepseek_det.{module}.LONGEST_STEP", 4 * PAGE)


def check_random_schedule(seed):
    draw = random.Random(seed)
    overlap = draw.random() < 0.5
    machine = Machine(draw.choice([168, 240, 1600]), 3, draw.choice([5, 19, -1]), overlap)
    scheduler = machine.scheduler
    table = scheduler.table
    stems = [draw.choices(range(VOCAB), k=120) for _ in range(3)]
    requests = []
    for number in range(12):
        prompt = draw.choice(stems)[: draw.randint(1, 120)] + [number] * draw.randrange(2)
        drafts = answer(prompt, draw.randrange(40)) + [0] * 30 if draw.random() < 0.4 else None
        request = make_request(number, prompt, 40, drafts=drafts)
        requests.append(changed(request, ends_with_drafts=bool(drafts) and number % 2 == 0))

    def propose(rows, room):
        proposed = []
        for row, count in zip(rows, room, strict=True):
            known = table.tokens[row, : table.length[row]].tolist()
            drafts = answer(known, draw.randint(0, count)) + [0] * count
            proposed += drafts[:count]
        return Drafts(room, np.array(proposed))

    arriving = requests[::-1]
    while arriving or scheduler.running or scheduler.waiting or machine.in_flight:
        if arriving and draw.random() < 0.2:
            scheduler.add(arriving.pop())
        if scheduler.running and draw.random() < 0.01:
            scheduler.finish(draw.choice(list(scheduler.running.values())), "abort")
        machine.step(0 if overlap else draw.choice([0, 3, 30]), propose)
    assert scheduler.cache.leaked() == 0
    for number, delta in machine.deltas.items():
        count = len(delta.token_ids) if requests[number].ends_with_drafts else 40
        assert delta.token_ids == answer(requests[number].prompt, count)
    deltas = machine.deltas.values()
    return Counter(
        hits=sum(delta.cached_tokens for delta in deltas),
        preemptions=sum(delta.retractions for delta in deltas),
        accepted=sum(delta.accepted_drafts for delta in deltas),
    )


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 400), marks=pytest.mark.slow)])
def test_every_token_finds_its_own_window_in_any_schedule(few_window_pages, seeds):
    assert len(sum(map(check_random_schedule, seeds), Counter())) == 3


def test_that_fails_if_any_cached_page_is_resumed_from(few_window_pages, monkeypatch):
    def all_are_whole(self, pages):
        return np.full(len(pages), windows.ALL_LAYERS)

    monkeypatch.setattr(windows.WindowAllocator, "contents", all_are_whole)
    with pytest.raises(AssertionError, match="another's window"):
        for seed in range(10):
            check_random_schedule(seed)


def test_requests_of_one_step_share_whole_pages():
    machine = Machine(800, 3, -1)
    for number in range(3):
        machine.scheduler.add(make_request(number, [*range(30), number], 1))
    machine.step()
    assert [machine.deltas[number].cached_tokens for number in range(3)] == [0, 24, 24]


def test_requests_that_end_in_their_first_step_give_their_window_pages_back(few_window_pages):
    machine = Machine(4000, 1, -1)
    for number in range(VOCAB):
        assert machine.serve([number] * 20, 1).token_ids == answer([number] * 20, 1)


def test_the_ends_of_prompts_and_answers_and_known_branches_outlast_other_points(few_window_pages):
    machine = Machine(4000, 1, -1)
    prompt = [token % 7 for token in range(100)]
    reply = machine.serve(prompt, 30).token_ids
    machine.serve([8] * 250)
    assert machine.serve(prompt).cached_tokens == 96
    assert machine.serve(prompt + reply + [1, 2]).cached_tokens == 128
    assert machine.serve([*prompt[:50], 9]).cached_tokens == 0
    machine.serve([9] * 250)
    assert machine.serve([*prompt[:50], 10]).cached_tokens == 48
