"""Each pick's row comes home, and no more is sent than docs/scale-out.md says."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from deepseek_det.distributed.dispatch import Dispatcher
from deepseek_det.distributed.layout import Layout
from deepseek_det_kernels.cpu.router import route
from deepseek_det_kernels.formats import Routing
from tests.helpers import assert_same_bits

from .cluster import Ranks

V3_ROUTING = Routing(8, "sigmoid", groups=8, kept_groups=4, group_scored_by=2)
V3_EXPERTS = 256
V3_HIDDEN = 7168
V3_WIDTH = 2048
ROW = V3_HIDDEN * 2  # bytes
IDS = 8 * 4  # bytes of a token's picks


def marking(shard, count):
    """Experts that add their own number to a row."""
    own = shard.experts.of(count, "experts")

    def experts(x, ids, gather):
        assert len(x) > 1 or ids.max() < len(own)
        marks = torch.where(ids < len(own), ids + own.start, torch.nan)
        rows = (x[:, None] + marks[..., None]).flatten(0, 1)
        return rows.chunk(shard.columns.size, 1)[shard.columns.rank]

    return experts


@pytest.mark.parametrize(
    "layout", [Layout(4, dp=4, ep=4), Layout(4, dp=1, ep=2), Layout(6, dp=2, ep=3)], ids=str
)
def test_every_pick_comes_home_to_its_place(layout):
    """In the last layout an attention group's columns and an expert group's have other borders."""
    count = 12

    def check(rank, tokens, choices, is_graphed):
        group = ranks.groups[rank]
        own_tokens = tokens[group.requests.rank]
        generator = torch.Generator().manual_seed(group.requests.rank)
        x = torch.randn(own_tokens, 24, generator=generator)
        ids = torch.rand(own_tokens, choices, generator=generator).argsort(1)[:, :3].int()
        group.dispatcher.most_tokens = max(tokens)
        group.dispatcher.is_graphed = is_graphed
        found = group.dispatch(x, ids, count, marking(layout.experts(rank), count))
        expected = (x[:, None] + ids[..., None]).chunk(group.shard.size, 2)[group.shard.rank]
        assert_same_bits(found, expected)

    with Ranks(layout) as ranks:
        for case in (
            ([9, 1, 30, 2], count, False),
            ([1, 5, 1, 1], 3, False),  # only the first expert group has any work
            ([5] * 4, count, True),
            ([1] * 4, 3, True),
        ):
            ranks.each(lambda rank, case=case: check(rank, *case))


def test_in_a_graph_nothing_depends_on_a_tensors_values():
    """A meta tensor has none, so the host could not wait for one."""
    layout = Layout(8, dp=4, ep=4)
    world = SimpleNamespace(
        stacked=lambda x: x.new_empty(8, *x.shape),
        all_to_all=lambda x, sent, received: x.new_empty(sum(received)),
    )
    dispatcher = Dispatcher(layout, 3, layout.experts(3), world, gather=None)
    x = torch.empty(5, 24, device="meta")
    ids = torch.empty(5, 3, dtype=torch.int32, device="meta")

    def experts(x, ids, gather):
        return x.new_empty(ids.numel(), 12)

    dispatcher.most_tokens = 5
    with pytest.raises(NotImplementedError, match="meta"):
        dispatcher.run(x, ids, 12, experts)
    dispatcher.is_graphed = True
    assert dispatcher.run(x, ids, 12, experts).shape == (5, 3, 12)


def counted(group, traffic):
    """Count the collectives of a rank, and the bytes that the other ranks get from it."""

    def wrap(channel):
        stacked = channel.stacked
        all_to_all = channel.all_to_all

        def counted_stacked(x):
            traffic.update(collectives=1, bytes=x.nbytes * (channel.size - 1))
            return stacked(x)

        def counted_all_to_all(x, sent, received):
            leaving = sum(sent) - sent[group.world.rank]
            traffic.update(collectives=1, bytes=leaving * x.itemsize)
            return all_to_all(x, sent, received)

        channel.stacked = counted_stacked
        channel.all_to_all = counted_all_to_all

    for channel in group._channels.values():
        wrap(channel)


@pytest.mark.parametrize("ep", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_the_bytes_and_collectives_of_a_v3_layer_on_eight_ranks(ep):
    layout = Layout(8, dp=8, ep=ep)
    tokens = 8
    generator = torch.Generator().manual_seed(0)
    _, ids = route(torch.randn(8 * tokens, V3_EXPERTS, generator=generator), None, V3_ROUTING)
    sharing = 8 // ep

    def experts(x, ids, gather):
        gather(x.new_zeros(ids.numel(), V3_WIDTH // sharing))
        return x.new_zeros(ids.numel(), V3_HIDDEN // sharing)

    def layer(rank):
        x = torch.zeros(tokens, V3_HIDDEN, dtype=torch.bfloat16)
        ranks.groups[rank].dispatch(x, ids.chunk(8)[rank].int(), V3_EXPERTS, experts)

    def per_token(is_graphed):
        for group, own in zip(ranks.groups, traffic, strict=True):
            own.clear()
            group.dispatcher.most_tokens = tokens
            group.dispatcher.is_graphed = is_graphed
        ranks.each(layer)
        (collectives,) = {own["collectives"] for own in traffic}
        return collectives, sum(own["bytes"] for own in traffic) / len(ids)

    with Ranks(layout) as ranks:
        traffic = [Counter() for _ in ranks.groups]
        for group, own in zip(ranks.groups, traffic, strict=True):
            counted(group, own)
        eager = per_token(is_graphed=False)
        graphed = per_token(is_graphed=True)
    if ep == 1:
        assert eager == graphed == (4, 7 * IDS + 30 * ROW)
        return
    owners = (ids // (V3_EXPERTS // 8)).tolist()
    away = [
        [owner for owner in own if owner != token // tokens] for token, own in enumerate(owners)
    ]
    rows = sum(len(set(own)) + len(own) for own in away) / len(ids)
    assert eager == (3, 7 * IDS + rows * ROW) and rows == pytest.approx(10.5, abs=0.5)
    assert graphed == (3, 7 * IDS + 63 * ROW)
