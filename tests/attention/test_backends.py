"""Whole engines on each GPU backend, with the published head sizes that FA3 and FlashInfer need."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from deepseek_det.models.synthetic import PUBLISHED_HEADS
from tests.helpers import changed, make_request

from ..engine.driver import Bench, run
from ..engine.test_schedules import check_random_schedules, mixed_requests
from ..helpers import random_prompt, relative_error
from ..kernels.test_attention import FA3, FLASHINFER, TRITON

WITH_SPARSE = PUBLISHED_HEADS | {
    "v32": PUBLISHED_HEADS["v2-lite"] | {"index_head_dim": 128, "index_topk": 1500}
}


@pytest.mark.parametrize("name", WITH_SPARSE)
@pytest.mark.parametrize("backend", [TRITON, FA3])
def test_random_schedules_give_the_bits_of_lone_runs(checkpoint, backend, name):
    bench = Bench(checkpoint(name, **WITH_SPARSE[name]), "cuda", attention_backend=backend)
    # Every output then crosses, or lies just behind, a segment's edge.
    requests = [
        changed(request, prompt=random_prompt(2000) + request.prompt)
        for request in mixed_requests(60, False)
    ]
    check_random_schedules(bench, requests, 6)


@pytest.mark.parametrize("name", PUBLISHED_HEADS)
@pytest.mark.parametrize(
    ("backend", "deterministic"),
    [
        pytest.param(*item.values, mode, marks=item.marks)
        for item in (TRITON, FA3)
        for mode in (True, False)
    ]
    + [pytest.param("flashinfer", False, marks=FLASHINFER.marks)],
)
def test_prefill_and_graphed_decode_are_close_to_transformers(
    checkpoint, backend, deterministic, name
):
    folder = checkpoint(name, **PUBLISHED_HEADS[name])
    bench = Bench(folder, "cuda", deterministic, attention_backend=backend)
    requests = [
        make_request(n, random_prompt(n), 40, temperature=1.0, return_logprob=True, logprob_start=0)
        for n in (9, 300, 2030)
    ]
    outcomes = run(bench.core(chunked_prefill_size=700), requests)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).cuda()
    for request in requests:
        outcome = outcomes[request.id]
        ids = torch.tensor(request.prompt + outcome.tokens, device="cuda")
        expected = (
            reference(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0].cpu()
        )
        found = torch.tensor([score[0] for score in outcome.inputs + outcome.outputs])
        assert relative_error(found, expected) < 0.04
        # The median: a near tie may pick another expert.
        assert (found - expected)[-40:].abs().median() < 0.06
