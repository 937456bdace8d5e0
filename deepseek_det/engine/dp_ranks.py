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


class DpRanks:
    def __init__(self, args: ResolvedArgs, parallel: Parallel, pipeline: Pipeline) -> None:
        self._parallel = parallel
        self._pipeline = pipeline
        cached_tokens = 0 if args.disable_radix_cache else pipeline.scheduler.cache.capacity
        self.balancer = Balancer(parallel.requests.size, cached_tokens, args.max_running_requests)
        self._statuses = [_Status()]  # as of the last `collect`

    @property
    def were_working(self) -> bool:
        return any(status.is_working for status in self._statuses)

    @property
    def draft_length(self) -> int:
        """One for all, as a step lasts as long as its slowest rank. The busiest chooses."""
        return max(self._statuses, key=lambda status: status.running).draft_length

    def are_working(self) -> bool:
        return any(self._parallel.exchange(self._pipeline.working))

    def assign(self, commands: list[Command]) -> list[Command]:
        """On rank 0 alone, before the commands are broadcast."""
        ranks = [self.balancer.assign(item) for item in commands if isinstance(item, Request)]
        return [Assignment(ranks), *commands] if ranks else commands

    def own(self, commands: list[Command]) -> list[Command]:
        """Without the other groups' requests."""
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
        length = pipeline.speculator.budget.choose(running) if pipeline.speculator else 0
        return _Status(output_bytes, int(pipeline.working), running, length)

    def collect(self, events: list[Event]) -> list[Event]:
        """Rank 0 gets its own events, then the other groups' output. The others get nothing."""
        parallel = self._parallel
        reports = parallel.world.rank > 0 and parallel.shard.rank == 0
        output = [event for event in events if not isinstance(event, Reply)] if reports else []
        data = encode(output) if output else b""
        found = parallel.exchange_integers(list(self._status(len(data))))
        self._statuses = [_Status(*values) for values in found]
        sizes = [status.output_bytes for status in self._statuses]
        lines = parallel.collect_bytes(data, sizes) if any(sizes) else []
        if parallel.world.rank:
            return []
        return events + [event for line in lines if line for event in decode(line)]

    def note_endings(self, events: list[Event]) -> None:
        """Of the events that leave rank 0."""
        for event in events:
            if isinstance(event, OutputDelta) and event.finish:
                self.balancer.finish(event.id)

    def total_load(self, own: dict[str, Any]) -> dict[str, Any]:
        """The sums, with each group's own counts under `dp_ranks`."""
        parallel = self._parallel
        loads = parallel.exchange({name: own[name] for name in SUMMED})[:: parallel.shard.size]
        totals = {}
        for name in SUMMED:
            values = [load[name] for load in loads]
            totals[name] = None if None in values else sum(values)
        return own | totals | {"dp_ranks": loads}
