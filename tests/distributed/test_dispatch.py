"""Each pick's row comes home, and no more is sent than docs/scale-out.md says."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from deepseek_det.distributed.dispatch import Dispatcher
from deepseek_det.distributed.layout import Layout
from deepseek_det_kernels.cpu.experts import combine
from deepseek_det_kernels.cpu.router import route
from deepseek_det_kernels.formats import LEAVES, Mixture, Routing
from deepseek_det_kernels.weight_formats import Fp8Weight
from tests.helpers import assert_same_bits

from .cluster import Ranks
from .fp8_ops import quantize_for

V3_ROUTING = Routing(8, "sigmoid", groups=8, kept_groups=4, group_scored_by=2)
V3_EXPERTS = 256
V3_HIDDEN = 7168
V3_WIDTH = 2048
ROW = V3_HIDDEN * 2  # bytes
IDS = 8 * 4  # bytes of a token's picks
FP8 = 132 / 256  # of the bytes, with the scales


def as_it_is(x):
    return x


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
        found = group.dispatcher.run(x, ids, count, marking(layout.experts(rank), count), as_it_is)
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


@pytest.mark.parametrize("layout", [Layout(4, dp=4, ep=4), Layout(4, dp=1, ep=2)], ids=str)
def test_in_a_graph_every_leaf_comes_home_summed(layout):
    count = 12

    def check(rank, tokens, choices):
        group = ranks.groups[rank]
        generator = torch.Generator().manual_seed(group.requests.rank)
        x = torch.randn(tokens, 24, generator=generator)
        ids = (
            torch.rand(tokens, choices, generator=generator).argsort(1)[:, :3].sort(1).values.int()
        )
        weights = torch.rand(tokens, 3, generator=generator)
        experts = marking(layout.experts(rank), count)
        found = group.dispatcher.leaf_sums(x, ids, weights, count, experts, as_it_is, combine)
        outputs = (x[:, None] + ids[..., None]).chunk(group.shard.size, 2)[group.shard.rank]
        expected = combine(Mixture(outputs.flatten(0, 1), weights, ids, count), range(LEAVES))
        assert_same_bits(torch.cat(found, 1).flatten(0, 1), expected)

    with Ranks(layout) as ranks:
        for case in ((5, count), (1, count), (5, 3)):  # in the last, one group has all the picks
            ranks.each(lambda rank, case=case: check(rank, *case))


def test_pooled_tokens_come_home_summed():
    def mix(x, ids, weights, gather):
        return (x + (ids * weights).sum(1, keepdim=True)).chunk(4, 1)

    def check(rank, tokens, is_graphed):
        group = ranks.groups[rank]
        own_tokens = tokens[group.requests.rank]
        generator = torch.Generator().manual_seed(group.requests.rank)
        x = torch.randn(own_tokens, 24, generator=generator)
        ids = torch.randint(12, (own_tokens, 3), generator=generator).int()
        weights = torch.randint(9, (own_tokens, 3), generator=generator).float()
        group.dispatcher.most_tokens = max(tokens)
        group.dispatcher.is_graphed = is_graphed
        found = group.dispatcher.pool(x, ids, weights, lambda *given: mix(*given)[rank], as_it_is)
        expected = torch.cat(mix(x, ids, weights, None), 1).chunk(2, 1)[group.shard.rank]
        assert_same_bits(found, expected)

    with Ranks(Layout(4, dp=2)) as ranks:
        for case in (([9, 1], False), ([4, 4], False), ([1, 1], True), ([5, 5], True)):
            ranks.each(lambda rank, case=case: check(rank, *case))


@pytest.mark.parametrize("ep", [4, 1])
def test_in_a_graph_nothing_depends_on_a_tensors_values(ep):
    """A meta tensor has none, so the host could not wait for one."""
    layout = Layout(8, dp=4, ep=ep)
    world = SimpleNamespace(
        size=8,
        stacked=lambda x: x.new_empty(8, *x.shape),
        all_to_all=lambda x, sent, received: x.new_empty(sum(received)),
    )
    dispatcher = Dispatcher(layout, 3, layout.experts(3), world, gather=None)
    x = torch.empty(5, 24, device="meta")
    ids = torch.empty(5, 3, dtype=torch.int32, device="meta")

    def layer():
        if ep == 1:
            return dispatcher.pool(x, ids, ids.float(), lambda x, *_: x[:, :3], as_it_is)
        return dispatcher.run(x, ids, 12, lambda x, ids, _: x.new_empty(ids.numel(), 12), as_it_is)

    dispatcher.most_tokens = 5
    with pytest.raises(NotImplementedError, match="meta"):
        layer()
    dispatcher.is_graphed = True
    assert layer().shape == ((5, 12) if ep == 1 else (5, 3, 12))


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
    tokens = 32
    generator = torch.Generator().manual_seed(0)
    ids = route(torch.randn(8 * tokens, V3_EXPERTS, generator=generator), None, V3_ROUTING).ids
    sharing = 8 // ep
    encode = partial(quantize_for, Fp8Weight(None, None))

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    def experts(x, ids, gather):
        gather(zeros(ids.numel(), V3_WIDTH // sharing), encode)
        return zeros(ids.numel(), V3_HIDDEN // sharing)

    def mix(x, ids, weights, gather):
        return experts(x, ids, gather)[: len(x)]

    def layer(rank):
        dispatcher = ranks.groups[rank].dispatcher
        x = zeros(tokens, V3_HIDDEN)
        own = ids.chunk(8)[rank].int()
        if ep == 1:
            with_shared = torch.nn.functional.pad(own, (0, 1), value=V3_EXPERTS)
            return dispatcher.pool(x, with_shared, with_shared.float(), mix, encode)
        if dispatcher.sums_leaves:
            return dispatcher.leaf_sums(x, own, own.float(), V3_EXPERTS, experts, encode, combine)
        return dispatcher.run(x, own, V3_EXPERTS, experts, encode)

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
        assert eager == graphed == (3, 7 * (2 * 9 * 4 + FP8 * (ROW + 9 * V3_WIDTH * 2) + ROW / 8))
        return
    owners = (ids // (V3_EXPERTS // 8)).tolist()
    away = [
        [owner for owner in own if owner != token // tokens] for token, own in enumerate(owners)
    ]
    rows = sum(len(set(own)) + len(own) for own in away) / len(ids)
    assert eager == (3, 7 * IDS + rows * ROW) and rows == pytest.approx(10.5, abs=0.5)
    assert graphed == (2, 7 * (2 * IDS + FP8 * ROW + ROW))
