from collections import Counter

import numpy as np
import pytest

from deepseek_det import StartupError
from deepseek_det.generation import limits
from deepseek_det.generation.native_request import generate_samples
from deepseek_det.generation.repeats import SampleCounts
from deepseek_det.sampling.params import SamplingParams

from ..helpers import small_engine

FACES = [300, 301, 302, 303]
# At this temperature the model's own logits count for nothing: a fair die.
DIE = {"max_new_tokens": 1, "logit_bias": dict.fromkeys(map(str, FACES), 1e8)}
DIE["temperature"] = 1e6
PROMPTS = [[2 + index] for index in range(96)]
REPEATS = 6


def chi_square(outcomes, kinds):
    counts = Counter(outcomes)
    expected = len(outcomes) / kinds
    return (np.square([*counts.values()]).sum() / expected) - len(outcomes)


def throws(engine, prompts, **sampling):
    results = engine.generate(input_ids=prompts, sampling_params=DIE | sampling)
    return [result["output_ids"][0] for result in results]


@pytest.fixture(scope="module")
def shared_engine(checkpoint):
    with small_engine(checkpoint("v3"), preferred_sampling_params=None) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.reset_sample_counts()
    return shared_engine


def assert_independent(table):
    """Each bound is chi-square's at p = 0.001."""
    assert chi_square(table[0].tolist(), 4) < 16.3
    for lines in (table, table.T):  # successive repeats, and neighbouring prompts
        pairs = list(zip(lines[::2].ravel(), lines[1::2].ravel(), strict=True))
        assert chi_square(pairs, 16) < 37.7


def test_prompts_and_repeats_throw_independent_dice_in_any_order(engine):
    table = np.reshape(throws(engine, PROMPTS * REPEATS), (REPEATS, -1))
    assert_independent(table)
    engine.reset_sample_counts()
    again = throws(engine, PROMPTS[:8][::-1], n=REPEATS)
    assert np.reshape(again, (8, REPEATS))[::-1].T.tolist() == table[:, :8].tolist()


def sample(engine, stream=False, cache_salt="", **sampling):
    """An answer's seed, sample index and tokens."""
    sampling = DIE | {"max_new_tokens": 12} | sampling
    result = engine.generate(None, sampling, [5, 6], stream=stream, cache_salt=cache_salt)
    if stream:
        *_, result = result
    meta = result["meta_info"]
    return meta["sampling_seed"], meta["sample_index"], result["output_ids"]


def test_each_answer_reports_what_reproduces_it(engine):
    answers = [sample(engine), sample(engine, stream=True)]
    engine.flush_cache()
    answers.append(sample(engine))
    assert [index for _, index, _ in answers] == [0, 1, 2]
    assert len({tuple(tokens) for *_, tokens in answers}) == 3
    for seed, index, tokens in answers:
        assert 0 <= seed < 2**53
        assert sample(engine, sampling_seed=seed, sample_index=index)[2] == tokens


def test_only_repeats_of_one_sampled_request_without_a_seed_are_counted(engine):
    for settings in ({"sampling_seed": 7}, {"temperature": 0}, {"sample_index": 3}):
        assert sample(engine, **settings) == sample(engine, **settings)
    others = [{}, {"top_k": 5}, {"max_new_tokens": 13}, {"stop": "z"}, {"cache_salt": "tenant"}]
    answers = [sample(engine, **settings) for settings in others]
    assert {index for _, index, _ in answers} == {0}
    assert len({seed for seed, *_ in answers}) == len(others)


def test_the_random_seed_picks_the_samples_and_the_pools_size_does_not(make_builder):
    def seed(**flags):
        body = {"text": "a", "sampling_params": {"max_new_tokens": None}}
        return generate_samples(make_builder(**flags), body)[0].request.params.seed

    assert seed() == seed(pool=999) == seed(random_seed=42) != seed(random_seed=1)
    assert seed(fresh_seeds=True, random_seed=1) == seed(random_seed=1)
    for flags in ({"fresh_seeds": True}, {"enable_deterministic_inference": False}):
        assert seed(**flags) != seed(**flags)


def test_a_preferred_seed_gives_every_repeat_the_same_answer(checkpoint, engine):
    preferred = '{"sampling_seed": 42}'
    with small_engine(checkpoint("v3"), preferred_sampling_params=preferred) as fixed:
        assert sample(fixed) == sample(fixed) == sample(engine, sampling_seed=42)
        assert sample(fixed, sampling_seed=7) == sample(engine, sampling_seed=7)
        assert fixed.get_server_info()["preferred_sampling_params"] == {"sampling_seed": 42}
    assert engine.get_server_info()["random_seed"] == 42
    for bad, cause in [('{"top_p": 2}', "top_p must be a number"), ('{"n": 2}', "n can be set")]:
        with pytest.raises(StartupError, match=f"--preferred-sampling-params: {cause}"):
            small_engine(checkpoint("v3"), preferred_sampling_params=bad)


def test_independent_samples_also_counts_requests_with_a_seed(checkpoint):
    with small_engine(checkpoint("v3"), independent_samples=True) as engine:
        thrown = throws(engine, PROMPTS * REPEATS, sampling_seed=1234)
        assert_independent(np.reshape(thrown, (REPEATS, -1)))
        seed, index, tokens = sample(engine, sampling_seed=1234)
        assert sample(engine, sampling_seed=seed, sample_index=index) == (seed, index, tokens)


def test_only_the_first_repeat_is_logged(caplog):
    counts = SampleCounts()
    for index in range(3):  # of one request with n = 3
        counts.next_sample("key", SamplingParams(max_new_tokens=1, sample_index=index))
    assert not caplog.text
    for _ in range(2):
        counts.next_sample("key", SamplingParams(max_new_tokens=1))
    assert caplog.text.count("--preferred-sampling-params") == 1


@pytest.mark.slow
def test_a_count_never_wraps_and_is_never_forgotten(monkeypatch):
    monkeypatch.setattr(limits, "SAMPLE_INDEX", 2)
    counts = SampleCounts()
    params = SamplingParams(max_new_tokens=1)
    taken = [counts.next_sample("key", params) for _ in range(7)]
    for number in range(70_000):  # more than the database's cache holds
        counts.next_sample(f"{number:032}", params)
    taken += [counts.next_sample("key", params) for _ in range(7)]
    assert len({(item.seed, item.sample_index) for item in taken}) == 14
    assert max(item.sample_index for item in taken) == 2


def test_the_first_repeat_with_a_seed_names_the_flag_for_harnesses(make_builder, caplog):
    caplog.set_level("INFO", logger=SampleCounts.__module__)
    counts = SampleCounts()
    body = {"text": "a", "sampling_params": {"sampling_seed": 7, "n": 2}}
    for expected in (0, 1, 1):
        samples = generate_samples(make_builder(), body)
        assert list(map(counts.params_of, samples)) == [item.request.params for item in samples]
        assert caplog.text.count("--independent-samples") == expected
