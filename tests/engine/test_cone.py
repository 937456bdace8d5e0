"""A long prompt passes V4.1's last layers only where that is needed, and keeps its bits."""

import random
from collections import Counter

import pytest

from deepseek_det.cache.cone import Cone
from deepseek_det.layers.decoder import DecoderLayer

from ..helpers import changed, make_request, random_prompt
from .driver import Bench, run

WINDOW = 11
PAGE = 12
STEM = random_prompt(900)


@pytest.fixture(scope="module")
def benches(checkpoint):
    loaded = {}

    def on(device):
        if device not in loaded:
            loaded[device] = Bench(checkpoint("v41", engram_layer_ids=[1, 5]), device)
        return loaded[device]

    return on


def request_of(number, prompt, new=3):
    return make_request(number, prompt, new, temperature=1.0, return_logprob=True)


def whole_computation(bench, request):
    """Prompt log-probs need every row in every layer."""
    outcome = bench.alone(changed(request, logprob_start=0))
    outcome.inputs = []
    return outcome


@pytest.fixture
def rows_by_layer(monkeypatch):
    rows = Counter()

    def forward(layer, step, state, original=DecoderLayer.forward):
        state = original(layer, step, state)
        rows[id(layer)] += len(state.residual)
        return state

    monkeypatch.setattr(DecoderLayer, "forward", forward)
    return rows


def test_each_of_the_last_layers_computes_one_window_more_than_the_next(benches, rows_by_layer):
    bench = benches("cpu")
    request = request_of(1, STEM[:200], new=1)
    expected = whole_computation(bench, request)
    rows_by_layer.clear()
    assert bench.alone(request) == expected
    after_tip = 200 - 199 // PAGE * PAGE
    cone = [after_tip + WINDOW * windows for windows in (3, 2, 1, 1)]  # the last spares too few
    assert list(rows_by_layer.values()) == [200, 200, 200, *cone]


@pytest.mark.parametrize("chunk", [7, 50, 96])
def test_chunks_keep_the_bits(benches, device, chunk):
    bench = benches(device)
    request = request_of(1, STEM[:110])
    found = run(bench.core(chunked_prefill_size=chunk), [request])[1]
    assert found == whole_computation(bench, request)


def test_later_requests_resume_where_the_windows_allow_it(benches, device):
    bench = benches(device)
    core = bench.core(chunked_prefill_size=100)

    def cached_tokens(prompt):
        request = request_of(1, prompt)
        outcome = run(core, [request])[1]
        assert outcome == whole_computation(bench, request)
        return outcome.cached_tokens

    assert cached_tokens(STEM[:130]) == 0
    assert cached_tokens(STEM[:130]) == 120  # the tip of its cone
    # The page that ends at 96 has only the lower layers' windows, so the cone must start later.
    assert cached_tokens(STEM[:100] + [7] * 5) == 60
    assert cached_tokens(STEM[:100] + [8] * 5) == 96  # the request before filled that page
    assert cached_tokens(STEM[:50] + [9] * 60) == 48  # its own cone starts after that page


def test_a_cone_that_is_too_short_fails_that_test(benches, monkeypatch):
    bench = benches("cpu")
    request = request_of(1, STEM[:110])
    expected = whole_computation(bench, request)
    monkeypatch.setattr(Cone, "of", lambda specs: Cone(4, WINDOW - 5))
    assert bench.alone(request) != expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_branches_of_long_prompts_keep_their_bits_under_pressure(benches, device, seed):
    """The pool is small, so that requests are preempted and window pages are taken back."""
    bench = benches(device)
    draw = random.Random(seed)
    prompts = [
        STEM[: draw.randrange(20, 200)] + [number] * draw.randrange(60) for number in range(8)
    ]
    requests = [request_of(number, prompt, 14) for number, prompt in enumerate(prompts)]
    core = bench.core(
        draw.choice([280, 420, 2000]), chunked_prefill_size=draw.choice([31, 90, 700])
    )
    outcomes = run(core, requests, [draw.randrange(12) for _ in requests])
    assert outcomes == {request.id: whole_computation(bench, request) for request in requests}
