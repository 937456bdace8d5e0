import logging
from collections import Counter

import numpy as np
import pytest

from deepseek_det import RequestError
from deepseek_det.generation import limits
from deepseek_det.generation.repeats import Repeats, prompt_digest, prompt_seed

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


def test_prompts_and_repeats_throw_independent_dice(checkpoint):
    """Each bound is chi-square's at p = 0.001."""
    with small_engine(checkpoint("v3"), independent_samples=True) as engine:
        for seed in (None, 1234):
            table = np.reshape(throws(engine, PROMPTS * REPEATS, sampling_seed=seed), (REPEATS, -1))
            assert chi_square(table[0].tolist(), 4) < 16.3
            for lines in (table, table.T):  # successive repeats, and neighbouring prompts
                pairs = list(zip(lines[::2].ravel(), lines[1::2].ravel(), strict=True))
                assert chi_square(pairs, 16) < 37.7
        engine.flush_cache()
        again = throws(engine, PROMPTS[:8][::-1], sampling_seed=1234, n=REPEATS)
        assert np.reshape(again, (8, REPEATS))[::-1].T.tolist() == table[:, :8].tolist()


def test_by_default_all_throw_one_die_and_a_repeat_is_warned_of_once(checkpoint, caplog):
    with small_engine(checkpoint("v3")) as engine, caplog.at_level(logging.WARNING):
        assert len(set(throws(engine, PROMPTS[:16]))) == 1
        throws(engine, [[9, 9]], n=3)
        throws(engine, [[9, 9]] * 2, temperature=0)
        throws(engine, [[9, 9]] * 2, sample_index=1)
        assert "--independent-samples" not in caplog.text
        throws(engine, PROMPTS[:16] * 2)
        assert caplog.text.count("--independent-samples") == 1


def test_a_prompts_seed_is_pinned_and_survives_being_sent_back():
    digest = prompt_digest([5, 6])
    seeds = [prompt_seed(seed, digest) for seed in (42, 43, -(2**63), 2**63 - 1)]
    assert seeds[0] == 8752269995481894 and len(set(seeds)) == 4 and max(seeds) < 2**53
    assert [prompt_seed(seed, digest) for seed in seeds] == seeds
    assert prompt_seed(seeds[0], prompt_digest([5, 7])) != seeds[0]


def test_the_counts_are_bounded_and_follow_the_settings(make_parser, monkeypatch, caplog):
    monkeypatch.setattr(limits, "COUNTED_REQUESTS", 2)
    parser = make_parser(independent_samples=True)
    repeats = Repeats(are_independent=True)

    def index(text, stream=False, **sampling):
        body = {"text": text, "sampling_params": sampling, "stream": stream}
        return repeats.sample_index(parser.parse(body).requests[0])

    assert [index("a"), index("a", top_k=5), index("a", stream=True)] == [0, 0, 1]
    assert [index("a", sample_index=7), index("a", temperature=0), index("a")] == [7, 0, 2]
    assert not caplog.text
    assert [index("b"), index("a"), index("a", top_k=5)] == [0, 3, 0]
    assert caplog.text.count("will repeat its samples") == 1
    with pytest.raises(RequestError, match="sample_index must be an integer from 0"):
        index("a", sample_index=2**31)
