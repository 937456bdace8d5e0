"""What the cores of DP attention tell each other. Each attention group has requests of its own.

Rank 0 hands out the requests and collects the output. All ranks make these calls together.
"""

from typing import Any, NamedTuple

from msgspec import msgpack

from ..config.server_args import ResolvedArgs
from ..distributed.parallel import Parallel
from ..scheduler.request import OutputDelta, Request
from .balancer import Balancer
from .messages import Assignment, Command, Event, Reply, decode, encode
from .pipeline import Pipeline

SUMMED = ("running", "waiting", "used_tokens", "throughput", "leaked_slots")  # of a load


class _Status(NamedTuple):
    """What an attention group tells rank 0 at the end of a step."""

    is_working: bool = False
    running: int = 0
    draft_length: int = 0  # that the group's own budget would choose
    output: bytes = b""  # its encoded events


_STATUS = msgpack.Decoder(_Status)


class AttentionGroups:
    """Without DP attention there is one group, which has every request."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    @property
    def were_working(self) -> bool:
        """Whether any group had work at the last `collect`. Only rank 0 knows."""
        return self._pipeline.working

    def are_working(self) -> bool:
        return self._pipeline.working

    def draft_length(self) -> int:
        speculator = self._pipeline.speculator
        return speculator.budget.choose(len(self._pipeline.scheduler.running)) if speculator else 0

    def assign(self, commands: list[Command]) -> list[Command]:
        """Give each request a group. Only rank 0 calls this, before it broadcasts the commands."""
        return commands

    def own(self, commands: list[Command]) -> list[Command]:
        """Return the commands without the other groups' requests."""
        return commands

    def end_step(self) -> None:
        """Run this rank's experts for the other groups, until their step has ended too."""

    def collect(self, events: list[Event]) -> list[Event]:
        """Return, on rank 0, its own events followed by the other groups' output."""
        return events

    def note_endings(self, events: list[Event]) -> None:
        """Tell the balancer which of the requests have ended."""

    def forget_prefixes(self) -> None:
        """Tell the balancer that the caches were flushed."""

    def totals(self, *counts: int) -> list[int]:
        """Sum each count over the groups."""
        return list(counts)

    def total_load(self, own: dict[str, Any]) -> dict[str, Any]:
        """Sum the groups' loads, and list each one's own counts under `dp_ranks`."""
        return own


class DpAttentionGroups(AttentionGroups):
    def __init__(self, pipeline: Pipeline, args: ResolvedArgs, parallel: Parallel) -> None:
        super().__init__(pipeline)
        self._parallel = parallel
        cached_tokens = 0 if args.disable_radix_cache else pipeline.scheduler.cache.capacity
        self.balancer = Balancer(parallel.requests.size, cached_tokens, args.max_running_requests)
        self._statuses = [_Status()]  # as of the last `collect`; only rank 0 has them

    @property
    def were_working(self) -> bool:
        return any(status.is_working for status in self._statuses)

    def are_working(self) -> bool:
        return any(self._parallel.exchange(self._pipeline.working))

    def draft_length(self) -> int:
        """Take the busiest group's choice for all, as a step lasts as long as its slowest rank."""
        return max(self._statuses, key=lambda status: status.running).draft_length

    def end_step(self) -> None:
        self._pipeline.join_other_ranks()

    def forget_prefixes(self) -> None:
        self.balancer.forget_prefixes()

    def totals(self, *counts: int) -> list[int]:
        by_group = self._parallel.exchange_integers(list(counts))[:: self._parallel.shard.size]
        return [sum(column) for column in zip(*by_group, strict=True)]

    def assign(self, commands: list[Command]) -> list[Command]:
        ranks = [self.balancer.assign(item) for item in commands if isinstance(item, Request)]
        return [Assignment(ranks), *commands] if ranks else commands

    def own(self, commands: list[Command]) -> list[Command]:
        if not (commands and isinstance(commands[0], Assignment)):
            return commands
        ranks = iter(commands[0].dp_ranks)
        own_rank = self._parallel.requests.rank
        return [
            item
            for item in commands[1:]
            if not isinstance(item, Request) or next(ranks) == own_rank
        ]

    def collect(self, events: list[Event]) -> list[Event]:
        parallel = self._parallel
        pipeline = self._pipeline
        reports = parallel.world.rank > 0 and parallel.shard.rank == 0
        output = [event for event in events if not isinstance(event, Reply)] if reports else []
        own = _Status(
            is_working=pipeline.working,
            running=len(pipeline.scheduler.running),
            draft_length=super().draft_length(),
            output=encode(output) if output else b"",
        )
        self._statuses = list(map(_STATUS.decode, parallel.collect_bytes(msgpack.encode(own))))
        if parallel.world.rank:
            return []
        return events + [event for status in self._statuses for event in decode(status.output)]

    def note_endings(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, OutputDelta) and event.finish:
                self.balancer.finish(event.id)

    def total_load(self, own: dict[str, Any]) -> dict[str, Any]:
        parallel = self._parallel
        loads = parallel.exchange({name: own[name] for name in SUMMED})[:: parallel.shard.size]
        totals = {}
        for name in SUMMED:
            values = [load[name] for load in loads]
            totals[name] = None if None in values else sum(values)
        return own | totals | {"dp_ranks": loads}
