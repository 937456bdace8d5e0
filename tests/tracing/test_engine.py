"""A trace is the served pass, in every layout, and leaves the engine as it was."""

import numpy as np
import pytest
import torch

from deepseek_det import RequestError, locate
from deepseek_det.distributed.layout import Layout
from deepseek_det.engine.calls import HashWeights
from deepseek_det.engine.messages import Reply
from deepseek_det.models.synthetic import CONFIGS
from deepseek_det.weights import hashing
from tests.distributed.cluster import Cluster
from tests.engine.driver import Bench, call, run
from tests.helpers import make_request, random_prompt

from .sides import CoreSide, changed_weight

PROMPT = random_prompt(40)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("family", [name if name == "v4" else slow(name) for name in CONFIGS])
def test_a_trace_has_the_served_logits_and_the_same_bits_in_any_chunks(
    bench, device, family, monkeypatch
):
    own = bench(family, device)
    side = CoreSide(own.core(64, disable_cuda_graph=True))
    trace = side.trace(PROMPT, [39])
    read = {name for operation in trace.operations for name in operation.weights}
    assert read == own.model.weights.placements.keys()
    logits = torch.tensor(trace.operations[-1].kept_values()[0])
    (drawn,) = own.alone(make_request(1, PROMPT, 1, temperature=0.0, return_logprob=True)).outputs
    assert drawn.token_id == logits.argmax()
    assert drawn.logprob == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-5)

    monkeypatch.setattr("deepseek_det.runner.trace_pass.CHUNK", 17)
    assert side.trace(PROMPT, [39]) == trace


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("v32", {}),
        slow("v41", {"speculative_algorithm": "DSPARK"}),
        slow("v3", {"enable_return_routed_experts": True}),
    ],
)
def test_running_requests_keep_their_bits_and_their_cache(checkpoint, device, family, flags):
    own = Bench(checkpoint(family), device, **flags)
    request = make_request(1, PROMPT, 6, temperature=1.0, return_logprob=True)
    core = own.core(256)
    events = core.step([request])
    for number in range(2, 5):
        events += core.step([call(number, "trace", {"input_ids": PROMPT[::-1]})])
    while core.busy:
        events += core.step([])
    traces = [event.trace for event in events if isinstance(event, Reply)]
    assert len(traces) == 3 and traces[0] == traces[2] is not None
    outputs = [entry for event in events if event.id == 1 for entry in event.output_logprobs]
    again = run(core, [request])[1]
    assert outputs == again.outputs == own.alone(request).outputs and again.cached_tokens


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("v32", Layout(2)),
        slow("v41-fp4", Layout(2)),
        slow("v32", Layout(2, dp=2, ep=2)),
        slow("v3-fp8", Layout(2)),
        slow("v32", Layout(4, dp=2)),
        slow("v4", Layout(4)),
        slow("v41-fp4", Layout(2, dp=2)),
        slow("qwen2", Layout(4)),
        slow("qwen3", Layout(2)),
        slow("qwen3-moe", Layout(2, ep=2)),
        slow("gpt-oss", Layout(2)),
        slow("gpt-oss-mxfp4", Layout(2, dp=2, ep=2)),
    ],
)
def test_traces_and_digests_are_the_same_in_any_layout(bench, checkpoint, family, layout):
    alone = CoreSide(bench(family).core(64))
    with Cluster(layout, checkpoint(family)) as cluster, cluster.serving() as leader:
        sharded = CoreSide(leader)
        assert locate(alone, sharded, PROMPT).is_equal
        assert sharded.ask(HashWeights()).digests == alone.ask(HashWeights()).digests is not None

        last = cluster.models[layout.tp // layout.dp - 1 if layout.ep == 1 else -1]
        tensors = last.weights.placements.items()
        held = [name for name, (first, *_) in tensors if first.target is not None]
        name = [name for name in held if "layers.1." in name and "shared" not in name][-1]
        with changed_weight(last, name):
            assert locate(alone, sharded, PROMPT).first.differing_weights == [name]


def test_a_fault_in_another_attention_group_is_named_with_its_rank(bench, checkpoint):
    norm = "model.layers.2.input_layernorm"
    with Cluster(Layout(2, dp=2), checkpoint("v32")) as cluster, cluster.serving() as leader:
        sides = CoreSide(bench("v32").core(64)), CoreSide(leader)
        assert locate(*sides, PROMPT).is_equal
        with changed_weight(cluster.models[1], f"{norm}.weight"):
            found = locate(*sides, PROMPT)
    assert not found.is_equal and f"In B, rank 1 differs from rank 0, first in {norm}." in str(
        found
    )


@pytest.mark.slow
def test_a_tied_embedding_has_one_digest_in_any_layout(checkpoint):
    folder = checkpoint("llama", tie_word_embeddings=True, num_hidden_layers=1)
    alone = CoreSide(Bench(folder, "cpu").core(64))
    with Cluster(Layout(2), folder) as cluster, cluster.serving() as leader:
        assert CoreSide(leader).ask(HashWeights()).digests == alone.ask(HashWeights()).digests
        assert locate(alone, CoreSide(leader), PROMPT).first is None


def reference_digest(values):
    """The digest as weights/hashing.py defines it, in Python's integers."""

    def factor(axis, index):
        x = (index + 1) * 2**32 + axis
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31 | 1

    bits = np.ndenumerate(values.float().cpu().numpy().view(np.int32))
    total = sum(int(value) * factor(0, row) * factor(1, column) for (row, column), value in bits)
    return f"{total % 2**64:016x}"


def test_a_digest_follows_its_definition_in_any_slabs_and_portions(bench, device, monkeypatch):
    own = bench("v41-fp4", device)
    name = "layers.0.ffn.gate.weight"
    whole = CoreSide(own.core(64, disable_cuda_graph=True)).ask(HashWeights()).digests
    assert whole[name] == reference_digest(own.model.weights.placements[name][0].target)
    assert len(set(whole.values())) == len(whole)

    monkeypatch.setattr(hashing, "SLAB", 4000)
    monkeypatch.setattr("deepseek_det.engine.control.inspection.VALUES_AT_A_TIME", {device: 10**6})
    side = CoreSide(own.core(64, disable_cuda_graph=True))
    replies = [side.ask(HashWeights()).digests for _ in range(9)]
    assert replies[0] is None and replies[-1] == whole


@pytest.mark.slow
def test_the_normal_mode_is_traced_through_its_own_form_of_attention(checkpoint, bench):
    normal = CoreSide(Bench(checkpoint("v3"), "cpu", deterministic=False).core(64))
    growth = locate(CoreSide(bench("v3").core(64)), normal).growth
    assert 0 < growth[-1].median < 0.1


def test_bad_requests_are_refused(bench):
    side = CoreSide(bench("v32").core(64))
    for arguments, message in [
        (([],), "1 to 5120 tokens, not 0"),
        (([2] * 5121,), "1 to 5120 tokens, not 5121"),
        (([520],), "from 0 to 519"),
        (([2], [1]), "positions must be"),
    ]:
        with pytest.raises(RequestError, match=message):
            side.trace(*arguments)
    assert side.weight_digests(["no such tensor"]) == {}
    with pytest.raises(RequestError, match="two models: A has 3 layers, and B 7"):
        locate(side, CoreSide(bench("v41-fp4").core(64)), [2])
    with pytest.raises(RequestError, match="two models: model.layers.0.self_attn"):
        locate(side, CoreSide(bench("gpt-oss").core(64)), [2])
    with pytest.raises(TypeError, match="not str"):
        locate(side, "http://127.0.0.1")
