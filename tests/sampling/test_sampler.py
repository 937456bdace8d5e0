"""The sampler against a float64 reference that follows docs/reference/numerics.md,
one row at a time.
"""

from collections import Counter

import numpy as np
import pytest
import torch

from deepseek_det.layers.ops import pick_ops
from deepseek_det.sampling.sampler import SORTED_ROWS, sample
from deepseek_det.sampling.sites import SampleSites
from deepseek_det.scheduler.request_table import RequestTable, Sequence

# Checked against its published answers in tests/kernels.
from deepseek_det_kernels.cpu.sampling.gumbel import philox
from deepseek_det_kernels.formats import History
from tests.helpers import changed, make_request

from ..helpers import random_prompt, reference_context_hash, scored_output, small_engine

VOCAB = 203
PROMPT = [0, 1, 2]
EARLIER = [3, 4, 3, 5, 3]
POSITION = len(PROMPT + EARLIER)
PENALTIES = {
    "frequency_penalty": 0.4,
    "presence_penalty": 0.3,
    "repetition_penalty": 1.5,
    "logit_bias": [(3, 1.5)],
}
SETTINGS = {
    "plain": {},
    "greedy": {"temperature": 0.0, "top_k": 2, **PENALTIES},
    "hot": {"temperature": 1.7, "sample_index": 2},
    "frequency": {"frequency_penalty": 0.7},
    "presence": {"presence_penalty": -1.1},
    "repetition": {"repetition_penalty": 1.8},
    "bias": {"logit_bias": [(0, -100.0), (VOCAB - 1, 6.0)]},
    "too early to stop": {"min_new_tokens": len(EARLIER) + 1, "stop_token_ids": [1, 4]},
    "late enough to stop": {"min_new_tokens": len(EARLIER), "stop_token_ids": [1, 4]},
    "top-k": {"temperature": 3.0, "top_k": 4},
    "top-p": {"temperature": 2.0, "top_p": 0.35},
    "min-p": {"temperature": 2.0, "min_p": 0.3},
    "all": {"temperature": 2.5, "top_k": 30, "top_p": 0.4, "min_p": 0.15, **PENALTIES},
    "log-prob temperature": {"temperature": 0.6, "logprob_temperature": 1.4, **PENALTIES},
}


def case(number, **settings):
    """(request, logits).

    The prompt's and the earlier tokens are likely ones, except 5, whose logit is negative.
    """
    logits = np.random.default_rng(number).normal(0, 2, VOCAB).astype(np.float32)
    logits[:6] += [5, 5, 5, 5, 5, -8]
    scoring = {
        "return_logprob": True,
        "top_logprobs": number % 6,
        "chosen_token_ids": [5, 3, 0][: number % 4],
    }
    seed = (-1) ** number * (number + 2**40)
    return make_request(
        number, PROMPT, 9, **{"temperature": 1.0, "seed": seed} | scoring | settings
    ), logits


def product(device, cases, position=POSITION):
    """One call's log-probs, for requests that have all drawn EARLIER."""
    table = RequestTable(len(cases), POSITION, VOCAB)
    slots = np.arange(len(PROMPT))
    rows = np.array([table.join(Sequence(request, None), slots[:0], slots) for request, _ in cases])
    tokens = torch.tensor(PROMPT + EARLIER, dtype=torch.int32, device=device)
    sites = SampleSites(
        table_rows=rows,
        positions=np.full(len(rows), position),
        prompt_lengths=table.prompt_length[rows],
        token_ids=table.tokens[rows, position],
        context_hashes=table.context_hash[rows],
        hashed_lengths=table.known[rows],
        settings=table.settings[rows],
        params=table.params[rows],
    )
    page_table = torch.arange(POSITION).int().repeat(len(rows) + 1, 1).to(device)
    history = History(page_table, tokens, tokens.new_full((len(rows) + 1, 1), EARLIER[-1]))
    logits = torch.tensor(np.stack([logits for _, logits in cases]), device=device)
    draws = sample(pick_ops(device, deterministic=True), logits, sites, history)
    fed_back = history.drawn[1:, 0].tolist()  # which also waits for the device
    assert fed_back == (draws.token_ids.tolist() if sites.is_draw[0] else [EARLIER[-1]] * len(rows))
    return draws.token_logprobs()


def log_softmax(x):
    return x - np.logaddexp.reduce(x)


def reference(request, logits):
    plain = logits.astype(float)
    x = logits.astype(float)
    for token, count in Counter(EARLIER).items():
        x[token] -= count * request.params.frequency_penalty + request.params.presence_penalty
        x[token] *= request.params.repetition_penalty ** (-1 if x[token] > 0 else 1)
    for token, bias in request.params.logit_bias:
        x[token] += bias
    if len(EARLIER) < request.params.min_new_tokens:
        x[request.params.stop_token_ids] = -np.inf
    logprobs = log_softmax(x / (request.params.temperature or 1))

    kept = []
    mass = 0.0
    probabilities = np.exp(logprobs)
    for token in np.argsort(-x, kind="stable").tolist():
        if (
            len(kept) == request.params.top_k
            or mass > request.params.top_p
            or probabilities[token] < request.params.min_p * probabilities.max()
        ):
            break
        kept.append(token)
        mass += probabilities[token]
    high, low = divmod(reference_context_hash(PROMPT + EARLIER), 2**32)
    bits = philox(request.params.seed, np.arange(VOCAB), low, request.params.sample_index, high)
    uniforms = (bits + 0.5) / 2**32
    noise = -np.log(-np.log(1 - uniforms)) * (request.params.temperature > 0)
    drawn = max(kept, key=lambda token: logprobs[token] + noise[token])

    if request.params.logprob_temperature:
        logprobs = log_softmax(plain / request.params.logprob_temperature)
    entries = [(pytest.approx(value, abs=2e-5), token) for token, value in enumerate(logprobs)]
    top = np.argsort(-logprobs, kind="stable")[: request.params.top_logprobs]
    return (
        *entries[drawn],
        [entries[token] for token in top],
        [entries[token] for token in request.params.chosen_token_ids],
    )


@pytest.mark.parametrize("name", SETTINGS)
def test_draws_and_log_probs_are_those_of_float64(device, name):
    cases = [case(number, **SETTINGS[name]) for number in range(40)]
    assert product(device, cases) == [reference(*item) for item in cases]


def test_a_row_has_the_same_bits_among_other_settings(device):
    every = list(SETTINGS.values())
    # Several sorts.
    cases = [case(number, **every[number % len(every)]) for number in range(4 * SORTED_ROWS)]
    together = product(device, cases)
    assert product(device, cases[::-1]) == together[::-1]
    assert [product(device, [item])[0] for item in cases[-28:]] == together[-28:]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 1}, {9}),
        ({"top_k": 3}, {9, 20, 30}),  # of equal logits, the lower ids
        ({"top_p": 1e-9}, {9}),
        ({"top_p": 0.39}, {9}),
        ({"top_p": 0.41}, {9, 20}),  # the token that crosses the line is kept
        ({"min_p": 1.0}, {9}),
        ({"min_p": 0.26}, {9, 20}),
        ({"min_p": 0.24}, {9, 20, 30, 40, 50, 60}),
        # Judged after top-k, 9 would have two thirds, and be alone.
        ({"top_k": 2, "top_p": 0.5}, {9, 20}),
    ],
)
def test_filters_keep_exactly_their_tokens(device, settings, kept):
    logits = np.full(VOCAB, -50, np.float32)
    logits[[9, 20, 30, 40, 50, 60]] = np.log([4, 2, 1, 1, 1, 1])
    logits[30] = -0.0
    cases = [(case(number, top_logprobs=5, **settings)[0], logits) for number in range(80)]
    scores = product(device, cases)
    assert {score[1] for score in scores} == kept
    assert [token for _, token in scores[0][2]] == [9, 20, 30, 40, 50]


@pytest.mark.parametrize("temperature", [None, 0.5])
def test_a_prompt_token_is_scored_without_the_sampling_settings(device, temperature):
    request, logits = case(0, logprob_temperature=temperature, **SETTINGS["all"])
    expected = log_softmax(logits.astype(float) / (temperature or 1))[PROMPT[2]]
    assert product(device, [(request, logits)], position=2) == [
        (pytest.approx(expected, abs=2e-5), PROMPT[2], [], [])
    ]


def test_no_two_seeds_and_sample_indices_share_a_stream(device):
    request = case(0)[0]
    flat = np.zeros(VOCAB, np.float32)
    seeds = (0, 1, 2, 3, -1, 2**32, 2**32 + 1, -(2**63))
    cases = [
        (changed(request, seed=seed, sample_index=index), flat)
        for seed in seeds
        for index in range(4)
    ]
    draws = [
        [score[1] for score in product(device, cases, position=position)]
        for position in range(3, 7)
    ]
    assert len(set(zip(*draws, strict=True))) == len(cases)
    assert len(set(map(tuple, draws))) == len(draws)


def test_n_samples_are_distinct_and_repeatable_with_and_without_a_seed(checkpoint, device):
    with small_engine(checkpoint("v3"), device, preferred_sampling_params=None) as engine:

        def ask(n, **seed):
            sampling = {"n": n, "max_new_tokens": 8, "temperature": 1.5, "ignore_eos": True, **seed}
            results = engine.generate(
                input_ids=random_prompt(9), sampling_params=sampling, return_logprob=True
            )
            assert len({tuple(result["output_ids"]) for result in results}) == n
            (used,) = {result["meta_info"]["sampling_seed"] for result in results}
            return used, [scored_output(result) for result in results]

        seed, unseeded = ask(4)
        assert ask(4, sampling_seed=seed) == (seed, unseeded)
        assert ask(2, sampling_seed=seed) == (seed, unseeded[:2])
        assert not any(samples in unseeded for samples in ask(4)[1])
        assert not any(samples in unseeded for samples in ask(4, sampling_seed=seed + 1)[1])
