"""With DP attention, controls act on all groups at once."""

import pytest

from deepseek_det.distributed.layout import Layout
from deepseek_det.engine.calls import FlushCache
from deepseek_det.engine.messages import Call
from tests.engine.driver import Bench, call, run
from tests.engine.updates.versions import other_checkpoint, tensors_of
from tests.helpers import make_request, random_prompt

from .cluster import Cluster


def request(number, length=5, new_tokens=3):
    settings = {"temperature": 1.0, "return_logprob": True}
    return make_request(number, random_prompt(length), new_tokens, **settings)


def until_idle(leader, *commands):
    events = leader.step(list(commands))
    while leader.busy:
        events += leader.step([])
    return events


@pytest.fixture(scope="module")
def old(checkpoint):
    return checkpoint("v3", num_hidden_layers=2)


@pytest.fixture(scope="module")
def cluster(old):
    with Cluster(Layout(2, dp=2, ep=2), old) as cluster:
        yield cluster


def test_a_request_goes_to_its_prefix_and_the_load_counts_every_group(cluster):
    with cluster.serving() as leader:
        run(leader, [request(1, 40), request(2, 41)])
        again = run(leader, [request(3, 41), request(4, 40)])
        assert [outcome.cached_tokens for outcome in again.values()] == [40, 39]

        leader.step([request(5, 41, new_tokens=9), request(6, 41, new_tokens=9)])
        load = leader.load()
        assert load["running"] == 2 and [own["running"] for own in load["dp_ranks"]] == [0, 2]
        (reply,) = leader.step([Call(7, FlushCache())])
        assert "2 requests are running" in reply.refusal
        until_idle(leader)


def test_a_pause_reports_every_groups_tokens_before_it_answers(cluster):
    with cluster.serving() as leader:
        for commands in ([request(1, new_tokens=9), request(2, 6, new_tokens=9)], [], []):
            leader.step(commands)
        events = leader.step([call(3, "pause_generation", {"mode": "retract"})])
        assert [event.id for event in events] == [1, 2, 3] and events[-1].refusal is None
        events = until_idle(leader, call(4, "continue_generation"))
        assert [event.finish for event in events[1:]] == ["length"] * 2


def test_an_update_waits_for_every_group_and_reaches_every_expert(cluster, old, tmp_path):
    new = other_checkpoint(old, tmp_path)
    requests = [request(1), request(2, 6, new_tokens=8), request(3, 7), request(4, 8)]
    before, after = (run(Bench(folder, "cpu").core(), requests) for folder in (old, new))
    assert before != after
    tensors = list(tensors_of(new).items())
    with cluster.serving() as leader:
        lacking = [pair for pair in tensors if "experts.11.up_proj" not in pair[0]]
        (reply,) = leader.step([call(5, "update_weights_from_tensor", {"named_tensors": lacking})])
        assert "lacks model.layers.1.mlp.experts.11.up_proj.weight" in reply.refusal

        update = call(6, "update_weights_from_tensor", {"named_tensors": tensors})
        events = until_idle(leader, *requests[:2], update, *requests[2:])
        assert [event.id for event in events] == [1, 2, 6, 3, 4] and events.pop(
            2
        ).weights.updates == 1
        expected = [before[1], before[2], after[3], after[4]]
        assert [event.output_logprobs for event in events] == [own.outputs for own in expected]

        calls = [
            call(7, "release_memory_occupation", {"tags": ["weights", "kv_cache"]}),
            call(8, "resume_memory_occupation"),
            call(9, "update_weights_from_disk", {"model_path": str(old)}),
        ]
        replies = until_idle(leader, *calls)
        assert [(reply.id, reply.refusal) for reply in replies] == [(7, None), (8, None), (9, None)]
        assert run(leader, requests) == before
