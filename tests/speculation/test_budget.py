"""The draft length follows what pays, on made-up timings."""

import random
from collections import Counter

import numpy as np
import pytest

from deepseek_det.speculation.budget import DraftBudget


def serve(budget, requests, acceptance, cost_per_draft, steps=3000):
    """The speed over plain decoding's, and the length that most steps had."""
    draw = random.Random(0)
    lengths = Counter()
    tokens = 0
    seconds = 0
    for _ in range(steps):
        length = budget.choose(requests)
        misses = ([draw.random() >= acceptance for _ in range(length)] for _ in range(requests))
        accepted = np.array([[*own, True].index(True) for own in misses])
        cost = (1.3 + cost_per_draft * length if length else 1) * draw.uniform(0.98, 1.02)
        budget.observe(length, accepted, cost)
        lengths[length] += 1
        tokens += 1 + accepted.mean()
        seconds += cost
    return tokens / seconds, lengths.most_common(1)[0][0]


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("most", [1, 3, 11])
def test_useless_drafts_cost_little(requests, most):
    speed, length = serve(DraftBudget(most), requests, 0.0, cost_per_draft=0.3)
    assert length == 0 and speed > 0.96


@pytest.mark.parametrize(("cost_per_draft", "best"), [(0.01, 8), (0.15, 4), (1.5, 0)])
def test_the_length_that_pays_best_is_found(cost_per_draft, best):
    assert serve(DraftBudget(8), 8, 0.65, cost_per_draft)[1] == best


def test_drafting_comes_back_when_drafts_get_good():
    budget = DraftBudget(3)
    serve(budget, 4, 0.0, 0.1)
    speed, length = serve(budget, 4, 0.9, 0.1)
    assert length == 3 and speed > 1.7
