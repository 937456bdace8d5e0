"""Sampled answers occur as often as the model's reported probabilities say."""

import math

import pytest

from tests.helpers import changed, make_request, random_prompt

from ..engine.driver import Bench, run

YES = 7
NO = 8
COUNT = 300
# The bias leaves the model a choice between two tokens.
ASKED = {
    "temperature": 2.0,
    "logit_bias": [(YES, 100.0), (NO, 100.0)],
    "return_logprob": True,
    "chosen_token_ids": [YES],
}


@pytest.fixture
def bench(checkpoint, device):
    return Bench(checkpoint("llama", num_hidden_layers=1), device)


def deviations(bench, requests):
    """How far the count of YES is from the expected one, in standard deviations."""
    draws = [outcome.outputs[0] for outcome in run(bench.core(), requests).values()]
    chances = [math.exp(draw.chosen[0][0]) for draw in draws]
    variance = sum(chance * (1 - chance) for chance in chances)
    assert variance > COUNT / 10
    return abs(sum(draw.token_id == YES for draw in draws) - sum(chances)) / math.sqrt(variance)


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_prompts_of_one_length_and_one_seed_draw_independently(bench, seed):
    prompts = [random_prompt(6, number) for number in range(COUNT)]
    requests = [
        make_request(number, prompt, 1, seed=seed, **ASKED) for number, prompt in enumerate(prompts)
    ]
    assert deviations(bench, requests) < 3.5


@pytest.mark.parametrize("field", ["sample_index", "seed", "frequency_penalty"])
def test_repeats_draw_independently_by_their_seed_and_sample_index_alone(bench, field):
    requests = [
        make_request(number, random_prompt(6), 1, **ASKED, **{field: number})
        for number in range(COUNT)
    ]
    assert (deviations(bench, requests) < 3.5) == (field != "frequency_penalty")


def test_a_cut_answer_that_is_sent_again_as_a_prompt_goes_on_as_it_would_have(bench):
    request = make_request(1, random_prompt(9), 20, temperature=1.5, seed=3, return_logprob=True)
    whole = run(bench.core(), [request])[1]
    for cut in (1, 13):
        prompt = request.prompt + whole.tokens[:cut]
        rest = run(bench.core(), [changed(request, prompt=prompt, max_new_tokens=20 - cut)])[1]
        assert rest.outputs == whole.outputs[cut:]
