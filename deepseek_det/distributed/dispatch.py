"""Takes tokens to the ranks that hold their experts, and brings each pick's output home.

Nothing is added on the way, so the sum over a token's picks keeps its usual order.
"""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import ExpertShard, Layout

Gather = Callable[[Tensor], Tensor]  # joins the columns of the ranks that share an expert
# Takes rows [tokens, hidden] and their picks [tokens, picks] among this rank's experts, and returns
# this rank's columns of a row for each pick. In a CUDA graph, an id one past the last expert marks
# another rank's pick, whose row may be left unwritten.
Experts = Callable[[Tensor, Tensor, Gather], Tensor]

MOST_REHEARSED = 512  # tokens of a rank, in a graph whose kernels are compiled ahead


class Collectives(Protocol):
    def stacked(self, x: Tensor) -> Tensor: ...

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor: ...


def _shares(columns: int, ranks: int) -> list[range]:
    width = columns // ranks
    return [range(start, start + width) for start in range(0, columns, width)]


def _within(own: range, other: range) -> slice:
    """The columns that both have, counted from the start of `own`."""
    return slice(max(other.start - own.start, 0), max(other.stop - own.start, 0))


class Dispatcher:
    """The ranks of an attention group have the same tokens, and each carries its own columns."""

    def __init__(
        self, layout: Layout, rank: int, shard: ExpertShard, world: Collectives, gather: Gather
    ) -> None:
        self._rank = rank
        self._home = layout.requests(rank)
        self._attention = layout.attention(rank)
        self._shard = shard
        self._world = world
        self._gather = gather
        # Of the coming forward pass. Every rank must have set the same.
        self.most_tokens = 0  # that any attention group has
        self.is_graphed = False  # then all have equally many, and no shape may follow the routing

    def run(self, x: Tensor, ids: Tensor, count: int, experts: Experts) -> Tensor:
        """[tokens, picks, this rank's columns], for picks `ids` among the layer's `count`."""
        own = self._shard.experts.of(count, "routed experts")
        send = self._send_all if self.is_graphed else self._send_needed
        return send(x, ids, own, experts).unflatten(0, ids.shape)

    def rehearse(self, x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        """Launch the experts at the sizes that `run` would, on unwritten rows. Nothing is sent."""
        tokens, picks = ids.shape
        shapes = [(tokens, 1), (tokens * picks * self._home.size // self._shard.experts.size, 1)]
        if tokens <= MOST_REHEARSED:
            shapes.append((max(tokens * self._home.size, 2), picks))
        for rows, own_picks in shapes:
            if rows:
                experts(x.new_empty(rows, x.shape[1]), ids.new_zeros(rows, own_picks), self._gather)
        return x.new_empty(tokens, picks, x.shape[1] // self._attention.size)

    def _own_columns(self, x: Tensor) -> Tensor:
        return x.chunk(self._attention.size, 1)[self._attention.rank]

    def _all_ids(self, ids: Tensor) -> Tensor:
        """[attention groups, tokens, picks]"""
        if self._home.size == 1:
            return ids[None]
        return self._world.stacked(ids)[:: self._attention.size]

    def _send_all(self, x: Tensor, ids: Tensor, own: range, experts: Experts) -> Tensor:
        """Every row goes to every rank, and each sends back room for all of its picks."""
        hidden = x.shape[1]
        groups = self._home.size
        own_ids = self._all_ids(ids).flatten(0, 1) - own.start
        own_ids = own_ids.masked_fill((own_ids < 0) | (own_ids >= len(own)), len(own))
        if groups > 1:
            parts = self._world.stacked(self._own_columns(x)).unflatten(0, (groups, -1))
            x = parts.transpose(1, 2).reshape(-1, hidden)
        picks = ids.numel()
        if len(x) == 1:  # the kernels take a lone token's picks unsorted, as if all were theirs
            x = x.repeat(2, 1)
            own_ids = F.pad(own_ids, (0, 0, 0, 1), value=len(own))
        outputs = experts(x, own_ids, self._gather)[: groups * picks]
        returned = self._home_again(outputs, [picks] * groups, [picks] * self._shard.experts.size)
        owners = ids.flatten() // len(own)
        return returned.index_select(0, owners * picks + torch.arange(picks, device=x.device))

    def _send_needed(self, x: Tensor, ids: Tensor, own: range, experts: Experts) -> Tensor:
        """A row goes once to each rank that it needs. The host waits here, to learn the counts."""
        tokens, picks = ids.shape
        hidden = x.shape[1]
        home = self._home.rank
        here, owner_count, _ = self._shard.experts
        spare = self.most_tokens - tokens if self._home.size > 1 else 0
        all_ids = self._all_ids(F.pad(ids, (0, 0, 0, spare), value=-1))
        owners = all_ids // len(own)
        # [attention groups, tokens, picks, expert groups]
        is_picked = owners[..., None] == torch.arange(owner_count, device=x.device)
        is_needed = is_picked.any(2)
        row_counts, pick_counts = torch.stack([is_needed.sum(1), is_picked.sum((1, 2))]).tolist()

        own_picks = is_picked[..., here].flatten().nonzero()[:, 0]
        rows = own_picks // picks
        if self._home.size > 1:
            leaving = is_needed[home].T.nonzero()[:, 1]  # by expert group, then by token
            x = self._regroup(
                self._own_columns(x)[leaving],
                sent=row_counts[home],
                received=[counts[here] for counts in row_counts],
                held=_shares(hidden, self._attention.size),
                wanted=[range(hidden)] * self._shard.columns.size,
            )
            rows = is_needed[..., here].flatten().cumsum(0)[rows] - 1
        if len(rows):
            own_ids = all_ids.flatten()[own_picks] - own.start
            outputs = experts(x[rows], own_ids[:, None], self._gather)
        else:
            outputs = x.new_empty(0, hidden // self._shard.columns.size)

        sent = [counts[here] for counts in pick_counts]
        returned = self._home_again(outputs, sent, pick_counts[home])
        in_order = torch.empty_like(returned)
        in_order[owners[home, :tokens].flatten().argsort(stable=True)] = returned
        return in_order

    def _home_again(self, outputs: Tensor, sent: list[int], received: list[int]) -> Tensor:
        hidden = outputs.shape[1] * self._shard.columns.size
        held = _shares(hidden, self._shard.columns.size)
        return self._regroup(outputs, sent, received, held, _shares(hidden, self._attention.size))

    def _regroup(
        self,
        rows: Tensor,
        sent: list[int],
        received: list[int],
        held: list[range],
        wanted: list[range],
    ) -> Tensor:
        """Move rows from groups of one kind to groups of the other, in one all-to-all.

        The counts are by group. A sending group's members hold the columns `held`, and a
        receiving group's get `wanted`.
        """
        own_held = held[self._rank % len(held)]
        own_wanted = wanted[self._rank % len(wanted)]
        leaving = [
            block[:, _within(own_held, columns)] for block in rows.split(sent) for columns in wanted
        ]
        out = rows.new_empty(sum(received), len(own_wanted))
        places = [
            block[:, _within(own_wanted, columns)]
            for block in out.split(received)
            for columns in held
        ]
        if len(wanted) > 1:
            rows = torch.cat([block.flatten() for block in leaving])
        sizes = [place.numel() for place in places]
        arrived = self._world.all_to_all(rows, [block.numel() for block in leaving], sizes)
        if len(held) == 1:
            return arrived.view(out.shape)
        for place, part in zip(places, arrived.split(sizes), strict=True):
            place.copy_(part.view(place.shape))
        return out
