"""Requests go where their prefix is, or else to the least loaded rank."""

from collections import Counter

from deepseek_det.engine.balancer import Balancer
from tests.helpers import make_request, random_prompt


def assign(balancer, prompts, first_id=0):
    return [
        balancer.assign(make_request(number, prompt, 1))
        for number, prompt in enumerate(prompts, first_id)
    ]


def test_new_prompts_go_to_the_least_loaded_and_equals_take_turns():
    balancer = Balancer(3, 1024, 64)
    assert assign(balancer, [random_prompt(40, seed) for seed in range(4)]) == [0, 1, 2, 0]
    balancer.finish(2)
    assert assign(balancer, [random_prompt(41)], 4) == [2]


def test_a_conversation_stays_on_its_rank_until_its_prefix_is_forgotten():
    balancer = Balancer(2, 128, 64)
    first = random_prompt(64)
    assert assign(balancer, [first, first + random_prompt(30)]) == [0, 0]
    balancer.forget_prefixes()
    assert assign(balancer, [first], 2) == [1]


def test_a_rank_is_not_thought_to_hold_more_than_its_cache():
    for cached_tokens, expected in ((1024, 0), (64, 1)):
        balancer = Balancer(2, cached_tokens, 64)
        prompts = [random_prompt(64, seed) for seed in (0, 1, 2, 0)]
        assert assign(balancer, prompts) == [0, 1, 0, expected]


def test_a_short_shared_start_does_not_count():
    stem = random_prompt(16)
    prompts = [stem + random_prompt(200, seed) for seed in range(4)]
    assert assign(Balancer(4, 4096, 64), prompts) == [0, 1, 2, 3]


def test_a_short_shared_start_does_not_draw_lone_requests_to_one_rank():
    balancer = Balancer(4, 4096, 64)
    stem = random_prompt(16)
    ranks = []
    for number in range(4):
        ranks += assign(balancer, [stem + random_prompt(200, number)], number)
        balancer.finish(number)
    assert ranks == [0, 1, 2, 3]


def test_one_popular_prefix_spreads_to_every_rank():
    stem = random_prompt(700)
    prompts = [stem + random_prompt(70, seed) for seed in range(64)]
    assert Counter(assign(Balancer(4, 2**16, 64), prompts)) == dict.fromkeys(range(4), 16)
