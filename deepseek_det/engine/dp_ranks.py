"""What the cores of DP attention tell each other. Each attention group has requests of its own.

Rank 0 hands out the requests and collects the output. All ranks make these calls together.
"""

from typing import Any, NamedTuple

from ..config.server_args import ResolvedArgs
from ..distributed.parallel import Parallel
from ..scheduler.request import OutputDelta, Request
from .balancer import Balancer
from .messages import Assignment, Command, Event, Reply, decode, encode
from .pipeline import Pipeline

SUMMED = ("running", "waiting", "used_tokens", "throughput", "leaked_slots")  # of a load


class _Status(NamedTuple):
    output_bytes: int = 0
    is_working: int = False
    running: int = 0
    draft_length: int = 0  # that the rank's own budget would choose


class AttentionGroups:
    """Without DP attention there is one group, which has every request."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    @property
    def were_working(self) -> bool:
        """Whether any group had work at the last `collect`."""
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
        """The commands, without the other groups' requests."""
        return commands

    def end_step(self) -> None:
        """Help with the other groups' tokens, until their step has ended too."""

    def collect(self, events: list[Event]) -> list[Event]:
        """Rank 0 gets its own events, and then the other groups' output."""
        return events

    def note_endings(self, events: list[Event]) -> None:
        """Hear of the events that leave rank 0."""

    def forget_prefixes(self) -> None:
        """Hear that the caches were flushed."""

    def totals(self, *counts: int) -> list[int]:
        """Each count, summed over the groups."""
        return list(counts)

    def total_load(self, own: dict[str, Any]) -> dict[str, Any]:
        """The groups' summed load, with each one's own counts under `dp_ranks`."""
        return own


class DpAttentionGroups(AttentionGroups):
    def __init__(self, pipeline: Pipeline, args: ResolvedArgs, parallel: Parallel) -> None:
        super().__init__(pipeline)
        self._parallel = parallel
        cached_tokens = 0 if args.disable_radix_cache else pipeline.scheduler.cache.capacity
        self.balancer = Balancer(parallel.requests.size, cached_tokens, args.max_running_requests)
        self._statuses = [_Status()]  # as of the last `collect`

    @property
    def were_working(self) -> bool:
        return any(status.is_working for status in self._statuses)

    def are_working(self) -> bool:
        return any(self._parallel.exchange(self._pipeline.working))

    def draft_length(self) -> int:
        """A step lasts as long as its slowest rank, so the busiest chooses one length for all."""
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

    def _status(self, output_bytes: int) -> _Status:
        pipeline = self._pipeline
        running = len(pipeline.scheduler.running)
        return _Status(output_bytes, int(pipeline.working), running, super().draft_length())

    def collect(self, events: list[Event]) -> list[Event]:
        parallel = self._parallel
        reports = parallel.world.rank > 0 and parallel.shard.rank == 0
        output = [event for event in events if not isinstance(event, Reply)] if reports else []
        data = encode(output) if output else b""
        found = parallel.exchange_integers(list(self._status(len(data))))
        self._statuses = [_Status(*values) for values in found]
        sizes = [status.output_bytes for status in self._statuses]
        parts = parallel.collect_bytes(data, sizes) if any(sizes) else []
        if parallel.world.rank:
            return []
        return events + [event for part in parts for event in decode(part)]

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
