"""The graphs that follow a forward pass. On a CPU they are mimicked."""

import itertools

import pytest

from ..distributed.cpu_graphs import mimic_graphs
from ..engine.driver import Bench, run
from ..helpers import make_request, random_prompt
from ..speculation.drafters import set_lengths, watch_drafts

SETTINGS = [
    {},
    {"repetition_penalty": 1.9, "presence_penalty": 0.5},
    {"temperature": 1.0, "return_logprob": True},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 9},
    {"temperature": 0.7, "min_p": 0.1, "return_logprob": True, "logprob_start": 1},
    {"return_logprob": True, "logprob_temperature": 0.5},
    {"temperature": 0.7, "frequency_penalty": 1.5, "return_logprob": True, "logprob_start": 1},
]
SMALL = {"max_running_requests": 12, "cuda_graph_max_bs": 12, "chunked_prefill_size": 4}


@pytest.fixture(autouse=True)
def graphs_anywhere(monkeypatch, device):
    if device == "cpu":
        mimic_graphs(monkeypatch)


def test_draws_and_log_probs_in_a_graph_are_those_of_the_sampler(checkpoint, device, monkeypatch):
    bench = Bench(checkpoint("v3"), device)
    requests = [
        make_request(n, random_prompt(3, n), 14 + n, seed=-n, sample_index=n % 2, **own)
        for n, own in enumerate(SETTINGS * 2)
    ]
    expected = run(bench.core(disable_cuda_graph=True), requests)
    core = bench.core(disable_cuda_graph=False, **SMALL)
    monkeypatch.delattr("deepseek_det.runner.model_runner.sample")
    assert run(core, requests, arrivals=range(0, 2 * len(requests), 2)) == expected
    assert all(run(core, [own])[own.id].tokens == expected[own.id].tokens for own in requests[:3])


@pytest.mark.parametrize("name", ["v3", pytest.param("v4", marks=pytest.mark.slow)])
def test_mtp_keys_that_a_graph_kept_give_the_same_drafts(checkpoint, device, monkeypatch, name):
    folder = checkpoint(name, num_hidden_layers=2, num_nextn_predict_layers=1)
    bench = Bench(folder, device, speculative_algorithm="EAGLE")
    requests = [make_request(n, random_prompt(2, n), 8) for n in range(9)]  # padded to 12

    def drafts_of(core):
        found = []
        set_lengths(core, itertools.cycle([0, 0, 0, 2, 2]).__next__)
        watch_drafts(core, lambda request, output, drafts: found.append(drafts.tolist()))
        run(core, requests)
        return found

    expected = drafts_of(bench.core(disable_cuda_graph=True, **SMALL))
    core = bench.core(disable_cuda_graph=False, **SMALL)
    monkeypatch.delattr("deepseek_det.runner.mtp_keys.Uploader")  # so every step needs a graph
    assert drafts_of(core) == expected and any(expected)
