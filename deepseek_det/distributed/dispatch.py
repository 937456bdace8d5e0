"""Sends tokens to the ranks that hold their experts, and brings the results back.

A rank sums only whole leaves of a `Mixture`, so the sum over a token's picks keeps its usual order.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.formats import LEAVES, Mixture
from deepseek_det_kernels.weight_formats import Rows

from .layout import ExpertShard, Layout
from .packing import Collectives, Encode, gather_encoded

Gather = Callable[[Tensor, Encode], Rows]  # joins the columns of the ranks that share an expert
# Takes rows [tokens, hidden] and their picks [tokens, picks] among this rank's experts, and returns
# this rank's columns of a row for each pick. In a CUDA graph, an id one past the last expert marks
# another rank's pick, whose row may be left unwritten.
Experts = Callable[[Rows, Tensor, Gather], Tensor]
# Takes rows, their picks and the picks' weights, and returns this rank's columns of each row's sum.
Mix = Callable[[Rows, Tensor, Tensor, Gather], Tensor]
SumLeaves = Callable[[Mixture, range], Tensor]  # as `Ops.combine`

MOST_REHEARSED = 512  # tokens of a rank, in a graph whose kernels are compiled ahead
PADDING = -1  # the pick of a row that only fills a collective up


def _shares(columns: int, ranks: int) -> list[range]:
    width = columns // ranks
    return [range(start, start + width) for start in range(0, columns, width)]


def _within(own: range, other: range) -> slice:
    """Return the columns that both ranges have, counted from the start of `own`."""
    return slice(max(other.start - own.start, 0), max(other.stop - own.start, 0))


class Dispatcher:
    """One rank's end of the exchange. Each rank of an attention group sends its own columns."""

    def __init__(
        self, layout: Layout, rank: int, shard: ExpertShard, world: Collectives, gather: Gather
    ) -> None:
        self._rank = rank
        self._home = layout.requests(rank)
        self._attention = layout.attention(rank)
        self._shard = shard
        self._world = world
        self._gather = gather
        self.holds_all_experts = shard.experts.size == 1  # some columns of each
        # These describe the coming forward pass, and must be the same on every rank.
        self.most_tokens = 0  # that any attention group has
        self.is_graphed = False  # then all have equally many, and no shape may follow the routing
        self.is_rehearsal = False  # then kernels are only compiled, and nothing is sent

    @property
    def sums_leaves(self) -> bool:
        """Whether `leaf_sums` takes the place of `run`. It needs each leaf in one expert group."""
        return self.is_graphed and not self.is_rehearsal and LEAVES % self._shard.experts.size == 0

    def pool(self, x: Tensor, ids: Tensor, weights: Tensor, mix: Mix, encode: Encode) -> Tensor:
        """Run the experts on all groups' tokens, and return this rank's columns of its own sums.

        It needs `holds_all_experts`. A rank then has all of a token's picks, so it sums them before
        it sends them back.
        """
        tokens, picks = ids.shape
        groups = self._home.size
        has_fixed_shapes = self.is_graphed or self.is_rehearsal
        if not has_fixed_shapes and tokens < self.most_tokens:
            spare = (0, 0, 0, self.most_tokens - tokens)
            x = F.pad(x, spare)
            ids = F.pad(ids, spare, value=PADDING)
            weights = F.pad(weights, spare)
        rows, (ids, weights) = self._from_all_groups(x, encode, ids, weights)
        counts = [tokens] * groups
        if not has_fixed_shapes:  # the host waits here, as a last layer may leave tokens out
            is_real = ids[:, 0] != PADDING
            counts = is_real.view(groups, -1).sum(1).tolist()
            if sum(counts) < len(ids):
                real = is_real.nonzero()[:, 0]
                rows = rows[real]
                ids = ids[real]
                weights = weights[real]
        sums = mix(rows, ids[:, :picks], weights[:, :picks], self._gather)
        return self._home_again(sums, counts, [tokens])

    def run(self, x: Tensor, ids: Tensor, count: int, experts: Experts, encode: Encode) -> Tensor:
        """Run each pick of `ids`, among a layer's `count` routed experts, where its expert is.

        Returns [tokens, picks, this rank's columns].
        """
        own = self._shard.experts.of(count, "routed experts")
        if self.is_rehearsal:
            return self._rehearse(x, ids, experts)
        if self.is_graphed:
            outputs, _ = self._send_all(x, own, experts, encode, ids)
            places = ids // len(own) * ids.numel()
            places = places.flatten() + torch.arange(ids.numel(), device=x.device)
            return self._equal_shares(outputs).index_select(0, places).unflatten(0, ids.shape)
        return self._send_needed(x, ids, own, experts).unflatten(0, ids.shape)

    def leaf_sums(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        count: int,
        experts: Experts,
        encode: Encode,
        combine: SumLeaves,
    ) -> list[Tensor]:
        """As `run`, but return each expert group's sums [tokens, its leaves, this rank's columns].

        A graph must leave room for all that a group might send, and a group has few leaves.
        """
        owners = self._shard.experts
        own = owners.of(count, "routed experts")
        outputs, (ids, weights) = self._send_all(x, own, experts, encode, ids, weights)
        leaves = owners.of(LEAVES, "leaves")
        sums = combine(Mixture(outputs, weights, ids, count), leaves)
        return list(self._equal_shares(sums).unflatten(0, (owners.size, len(x), len(leaves))))

    def _rehearse(self, x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        """Launch the experts at the sizes that `run` would, on unwritten rows."""
        tokens, picks = ids.shape
        shapes = [(tokens, 1), (tokens * picks * self._home.size // self._shard.experts.size, 1)]
        if tokens <= MOST_REHEARSED:
            shapes.append((max(tokens * self._home.size, 2), picks))
        for rows, own_picks in shapes:
            if rows:
                experts(x.new_empty(rows, x.shape[1]), ids.new_zeros(rows, own_picks), self._gather)
        return x.new_empty(tokens, picks, x.shape[1] // self._attention.size)

    def _from_all_groups(
        self, x: Tensor, encode: Encode, *routes: Tensor
    ) -> tuple[Rows, list[Tensor]]:
        """Gather every group's rows and routes. A route's columns come once from each member."""
        own = self._own_columns(x)
        return gather_encoded(self._world, own, encode, self._attention.size, routes)

    def _own_columns(self, x: Tensor) -> Tensor:
        return x.chunk(self._attention.size, 1)[self._attention.rank]

    def _all_ids(self, ids: Tensor) -> Tensor:
        """Gather every group's picks, as [attention groups, tokens, picks]."""
        if self._home.size == 1:
            return ids[None]
        return self._world.stacked(ids)[:: self._attention.size]

    def _send_all(
        self, x: Tensor, own: range, experts: Experts, encode: Encode, *routes: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Dispatch with fixed sizes: every rank gets every row, and the `routes`, ids first.

        Returns a row for each pick of all groups, unwritten for another rank's, and their routes.
        """
        rows: Rows = x
        all_routes = list(routes)
        if self._home.size > 1:
            rows, all_routes = self._from_all_groups(x, encode, *routes)
            all_routes = [route[:, : routes[0].shape[1]] for route in all_routes]
        own_ids = all_routes[0] - own.start
        own_ids = own_ids.masked_fill((own_ids < 0) | (own_ids >= len(own)), len(own))
        picks = own_ids.numel()
        if len(rows) == 1:  # the kernels take a lone token's picks unsorted, as if all were theirs
            rows = x.repeat(2, 1)
            own_ids = F.pad(own_ids, (0, 0, 0, 1), value=len(own))
        return experts(rows, own_ids, self._gather)[:picks], all_routes

    def _equal_shares(self, rows: Tensor) -> Tensor:
        """Send each attention group its equal share of the rows. They arrive by expert group."""
        share = [len(rows) // self._home.size]
        return self._home_again(rows, share * self._home.size, share * self._shard.experts.size)

    def _send_needed(self, x: Tensor, ids: Tensor, own: range, experts: Experts) -> Tensor:
        """Send a row only to the ranks with its experts. The host waits to learn the counts."""
        tokens, picks = ids.shape
        hidden = x.shape[1]
        home = self._home.rank
        here, owner_count, _ = self._shard.experts
        spare = self.most_tokens - tokens if self._home.size > 1 else 0
        all_ids = self._all_ids(F.pad(ids, (0, 0, 0, spare), value=PADDING))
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
