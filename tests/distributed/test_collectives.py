"""What the ranks send each other: the start-up check of it, and how little a step needs."""

from collections import Counter
from types import SimpleNamespace

import pytest

from deepseek_det import StartupError
from deepseek_det.distributed.connections.channel import Channel
from deepseek_det.distributed.layout import Layout
from deepseek_det.runner.warmup import check_collectives
from tests.helpers import make_request, random_prompt

from .cluster import Cluster, Ranks


@pytest.fixture(scope="module")
def ranks():
    with Ranks(Layout(4, dp=2, ep=4)) as ranks:
        yield ranks


def refusals(ranks, capture_of=lambda rank: None):
    def check(rank):
        try:
            check_collectives(ranks.groups[rank], capture_of(rank))
        except StartupError as error:
            return str(error)

    return set(ranks.each(check))


def test_sound_channels_pass_and_every_kind_is_tried(ranks):
    assert refusals(ranks) == {None}
    assert {(trial.kind, trial.ranks) for trial in ranks.groups[0].trials(8)} == {
        (kind, size) for kind in ("all-gather", "broadcast", "all-to-all") for size in (2, 4)
    }


@pytest.mark.parametrize(("method", "kind"), [("stacked", "gather"), ("all_to_all", "to-all")])
def test_one_wrong_bit_on_one_rank_stops_every_rank(ranks, monkeypatch, method, kind):
    channel = ranks.groups[2]._channels[4]
    send = getattr(channel, method)

    def faulty(x, *counts):
        out = send(x, *counts)
        out.view(-1)[-1] ^= x.numel() > 2**20
        return out

    monkeypatch.setattr(channel, method, faulty)
    (refusal,) = refusals(ranks)
    assert (
        f"outside a CUDA graph, the all-{kind} of 2097152 bytes among 4 ranks gave rank 2"
        in refusal
    )


def test_a_graph_that_replays_stale_bytes_is_refused(ranks, monkeypatch):
    channel = ranks.groups[1]._channels[2]
    send = channel.stacked
    first_inputs = {}
    monkeypatch.setattr(channel, "stacked", lambda x: send(first_inputs.setdefault(len(x), x)))
    (refusal,) = refusals(ranks, lambda rank: lambda run: SimpleNamespace(replay=run))
    assert "in a CUDA graph, the all-gather of 24 bytes among 2 ranks gave rank 0" in refusal


def test_messages_of_any_size_arrive_whole(ranks):
    large = bytes(range(256)) * 2**15

    def talk(rank):
        group = ranks.groups[rank]
        heard = [group.broadcast_bytes(b"" if rank else data) for data in (b"", large, b"a")]
        return heard, group.collect_bytes(large[rank:])

    found = ranks.each(talk)
    assert all(heard == [b"", large, b"a"] for heard, _ in found)
    assert [collected for _, collected in found] == [[large, large[2:]], [], [], []]


@pytest.mark.parametrize(("layout", "expected"), [(Layout(2, dp=2, ep=2), 1), (Layout(2), 0)])
def test_the_collectives_on_the_host_in_a_step(checkpoint, monkeypatch, layout, expected):
    calls = Counter()
    run = Channel._run
    monkeypatch.setattr(Channel, "_run", lambda own, *what: (calls.update([own]), run(own, *what)))
    requests = [make_request(number, random_prompt(5 + number), 3) for number in (1, 2)]
    with (
        Cluster(layout, checkpoint("v3", num_hidden_layers=2)) as cluster,
        cluster.serving() as leader,
    ):
        calls.clear()
        events = leader.step(requests)
        steps = 1
        while leader.busy:
            events += leader.step([])
            steps += 1
        assert len(events) == 2 and calls[cluster.groups[0]._host] == expected * steps
