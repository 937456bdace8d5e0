"""Under random schedules, every layout gives the bits of one rank's lone runs."""

import functools
import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from deepseek_det.distributed import sharded
from deepseek_det.distributed.layout import Layout
from deepseek_det.models.families import read_config
from tests.engine.driver import Bench, run
from tests.engine.test_schedules import mixed_requests, with_drafts
from tests.helpers import changed
from tests.speculation.drafters import script_drafts

from .cluster import Cluster
from .cpu_graphs import mimic_graphs
from .fp8_ops import mimic_fp8

SHORT = {"context_length": 64}  # so that few graphs are captured
MOST_TOKENS = 12


@pytest.fixture(autouse=True)
def sharing_out_small_steps(monkeypatch):
    monkeypatch.setattr(sharded, "FEWEST_SHARED", 5)


def as_sent(outcome):
    """Tuples become lists on the way from another rank."""
    outputs, inputs = json.loads(json.dumps([outcome.outputs, outcome.inputs]))
    return replace(outcome, outputs=outputs, inputs=inputs)


def has_cone(folder):
    """For V4.1 with FP4 experts, prompts are longer, and no routed experts rule its cone out."""
    config = read_config(folder)
    return bool(config.engram and config.experts.fp4)


@functools.cache
def lone_runs(folder, with_experts, deterministic=True):
    bench = Bench(folder, "cpu", deterministic, enable_return_routed_experts=with_experts)
    requests = [
        changed(request, max_new_tokens=min(request.params.max_new_tokens, MOST_TOKENS))
        for request in mixed_requests(70 if has_cone(folder) else 30, with_experts)
    ]
    return bench, requests, {request.id: as_sent(bench.alone(request)) for request in requests}


def favouring(balancer, draw, ranks):
    """Send most requests to one rank, so that it preempts while others are idle."""
    weights = draw.sample([6, 2, *[1] * (ranks - 2)], ranks)
    balancer._choose = lambda *_: draw.choices(range(ranks), weights)[0]


def check_schedule(cluster, seed, requests, alone, **flags):
    draw = random.Random(seed)
    longest = max(len(request.prompt) for request in requests) + MOST_TOKENS
    algorithm = cluster.args.speculative_algorithm or (None, "NGRAM")[seed % 2]
    answers = {number: outcome.tokens for number, outcome in alone.items()}

    def prepare(core):
        if algorithm:  # the ranks of a group must draft alike
            own = random.Random(f"{seed} {core.parallel.requests.rank}")
            script_drafts(core, own, answers, cluster.plan.config.vocab_size)
            lengths = random.Random(seed)
            core.pipeline.speculator.budget.choose = lambda _: lengths.choice([0, 1, 3, 3, 3])

    settings = {
        "pool": longest + draw.choice([0, 10, 30]),
        "chunked_prefill_size": draw.choice([-1, 5, 17]),
        "max_running_requests": draw.choice([3, 9]),
        "disable_overlap_schedule": draw.random() < 0.3,
        "speculative_algorithm": algorithm,
        "speculative_num_steps": 3,
    }
    order = [
        with_drafts(draw, request, answers[request.id])
        for request in draw.sample(requests, len(requests))
    ]
    arrivals = [draw.randrange(10) for _ in order]
    aborts = {order[0].id: arrivals[0] + draw.randrange(4)}
    with cluster.serving(prepare=prepare, **settings | flags) as leader:
        if cluster.args.dp_size > 1 and seed % 3 < 2:
            favouring(leader.cores[0].dp_groups.balancer, draw, cluster.args.dp_size)
        outcomes = run(leader, order, arrivals, aborts)
    seen = Counter()
    for number, outcome in outcomes.items():
        outcome = as_sent(outcome)
        expected = alone[number]
        if outcome.finish == "abort":
            assert number in aborts
            assert outcome.outputs == expected.outputs[: len(outcome.outputs)], "other bits"
        else:
            assert outcome == expected, "other bits"
        seen.update(
            hits=outcome.cached_tokens,
            preemptions=outcome.retractions,
            aborts=outcome.finish == "abort",
            accepted=outcome.accepted,
        )
    return seen


def check_layout(folder, layout, monkeypatch=None, schedules=2, deterministic=True, **flags):
    """With `monkeypatch`, as if in CUDA graphs. It goes on until each kind of event was seen."""
    with_experts = "deepseek" in (folder / "config.json").read_text() and not has_cone(folder)
    bench, requests, alone = lone_runs(folder, with_experts, deterministic)
    flags |= {
        "enable_deterministic_inference": deterministic,
        "enable_return_routed_experts": with_experts,
    }
    if has_cone(folder):
        flags["context_length"] = 96
    with Cluster(layout, folder, bench.vocabulary, **SHORT | flags) as cluster:
        graph_flags = {}
        if monkeypatch:
            replays = mimic_graphs(monkeypatch, cluster)
            graph_flags = {"disable_cuda_graph": False, "cuda_graph_max_bs": 8}
        seen = Counter()
        for seed in range(20):
            if seed < schedules or not all(seen.values()):
                seen.update(check_schedule(cluster, seed, requests, alone, **graph_flags))
        assert all(seen.values()), seen
        if monkeypatch:
            assert replays[True] and replays[False]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        slow("v3", Layout(2, dp=2, ep=2)),
        slow("v3", Layout(4, dp=2, ep=4)),
        slow("v3", Layout(4, dp=4, ep=4)),
        slow("v3", Layout(4, dp=4, ep=2)),
        ("v3", Layout(2, dp=2)),
        slow("v32", Layout(2)),
        *(slow(name, Layout(4)) for name in ("v2-lite", "v4", "v41-fp4", "gpt-oss", "qwen3")),
        slow("v3", Layout(4, dp=2)),
        slow("v4", Layout(4, dp=2)),
        slow("gpt-oss", Layout(2, dp=2)),
        slow("v3", Layout(2, ep=2)),
        slow("v2-lite", Layout(4, ep=2)),
        slow("v3-fp8", Layout(4, dp=2, ep=2)),
        slow("v32", Layout(2, dp=2, ep=2)),
        slow("v4", Layout(4, dp=2, ep=2)),
        slow("v4-fp4", Layout(2, ep=2)),
        slow("v41", Layout(4, dp=2, ep=2)),
        slow("v41-fp4", Layout(2, dp=2)),
        slow("qwen3-moe", Layout(3, dp=3, ep=3)),
        slow("gpt-oss", Layout(4, dp=4, ep=2)),
        slow("gpt-oss-mxfp4", Layout(2, dp=2, ep=2)),
        slow("llama", Layout(4, dp=2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "tp{}-dp{}-ep{}".format(*value),
)
def test_random_schedules_give_one_ranks_bits(checkpoint, name, layout):
    check_layout(checkpoint(name), layout)


@pytest.mark.parametrize(
    ("algorithm", "layout"),
    [
        ("EAGLE", Layout(2, dp=2, ep=2)),
        slow("EAGLE", Layout(4, dp=2, ep=4)),
        slow("EAGLE", Layout(2, ep=2)),
        slow("EAGLE", Layout(4, dp=2)),
        slow("STANDALONE", Layout(4, dp=2, ep=2)),
        slow(None, Layout(4, dp=4, ep=4)),
    ],
    ids=lambda value: "tp{}-dp{}-ep{}".format(*value) if isinstance(value, Layout) else value,
)
def test_they_do_in_graphs_and_with_a_draft_model(checkpoint, monkeypatch, algorithm, layout):
    folder = checkpoint("v3", num_hidden_layers=2, num_nextn_predict_layers=1)
    draft = str(checkpoint("qwen3-moe", num_hidden_layers=1)) if algorithm == "STANDALONE" else None
    flags = {"speculative_algorithm": algorithm, "speculative_draft_model_path": draft}
    check_layout(folder, layout, monkeypatch, **flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm", "layout"),
    [
        ("v4-fp4", "EAGLE", Layout(2, dp=2, ep=2)),
        ("v41-fp4", "DSPARK", Layout(2, dp=2, ep=2)),
        ("v41", "DSPARK", Layout(2)),
    ],
    ids=["v4", "v41-dp2-ep2", "v41-tp2"],
)
def test_v4_and_v41_do_in_graphs(checkpoint, monkeypatch, name, algorithm, layout):
    folder = checkpoint(name, num_nextn_predict_layers=1)
    check_layout(folder, layout, monkeypatch, speculative_algorithm=algorithm)


@pytest.mark.parametrize(
    ("layout", "products"),
    [
        slow(Layout(2), {"dense", "gate_up", "down"}),
        slow(Layout(2, dp=2), {"gate_up", "down"}),
        slow(Layout(4, dp=2, ep=2), {"dense", "gate_up", "down"}),
    ],
    ids=["tp2", "tp2-dp2", "tp4-dp2-ep2"],
)
def test_they_do_when_activations_travel_in_fp8(checkpoint, monkeypatch, layout, products):
    widths = {"hidden_size": 256, "moe_intermediate_size": 256, "v_head_dim": 64}
    folder = checkpoint("v3-fp8", num_hidden_layers=2, **widths)
    arrived = mimic_fp8(monkeypatch)
    check_layout(folder, layout, monkeypatch, schedules=1)
    assert arrived.keys() == products


def test_normal_mode_fails_that_test(checkpoint):
    with pytest.raises(AssertionError, match="other bits"):
        check_layout(checkpoint("v3"), Layout(2, dp=2, ep=2), deterministic=False)
