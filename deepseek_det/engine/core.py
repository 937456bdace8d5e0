"""The engine's loop: take commands in order, run a step, and send what came of them."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..cache.radix_cache import RadixCache
from ..config.server_args import ResolvedArgs
from ..errors import RequestError
from ..runner.model_runner import ModelRunner
from ..scheduler.request import OutputDelta, Request
from ..scheduler.request_table import RequestTable
from ..scheduler.scheduler import Scheduler
from .batch_log import BatchLog
from .controls import Controls, Waiting
from .messages import Abort, Call, Command, Event, Reply, Shutdown, encode_for_ranks
from .pipeline import Pipeline
from .weight_updates import WeightUpdater

Receive = Callable[[bool], list[Command]]  # what has arrived; with True, it waits for something
Send = Callable[[list[Event]], None]

QUERIES = ("flush_cache", "load")  # calls that are answered at once; all others name a control


class _PendingControl(NamedTuple):
    call_id: int
    steps: Waiting


class Core:
    """Every rank runs one, on the same commands. Nothing else may decide a step: no clock."""

    def __init__(self, args: ResolvedArgs, runner: ModelRunner, capacity: int) -> None:
        model = runner.model
        self.args = args
        self.parallel = model.parallel
        cache = RadixCache(capacity, enabled=not args.disable_radix_cache)
        longest = min(capacity, args.context_length)
        table = RequestTable(args.max_running_requests, longest, model.config.vocab_size)
        self.scheduler = Scheduler(cache, table, args.chunked_prefill_size)
        log = BatchLog(args.decode_log_interval)
        overlap = not args.disable_overlap_schedule
        self.pipeline = Pipeline(self.scheduler, runner, log, overlap)
        self.weights = WeightUpdater(model, args)
        self._controls = Controls(args, self.pipeline, self.weights)
        self._queue: deque[Request | _PendingControl] = deque()  # a waiting control, and all after
        self._events: list[Event] = []

    def run(self, receive: Receive, send: Send) -> None:
        """Serve until a `Shutdown`."""
        while True:
            self.pipeline.linger()
            commands = receive(not self.busy)
            if any(isinstance(command, Shutdown) for command in commands):
                return
            events = self.step(commands)
            del commands  # they may hold a trainer's tensors
            if events:
                send(events)

    def close(self, failure: str | None = None) -> None:
        self.pipeline.runner = None  # NCCL cannot close while a graph holds one of its gathers
        self.parallel.close(failure)

    @property
    def busy(self) -> bool:
        """Whether a step without commands would do anything."""
        return self.pipeline.working or bool(self._queue)

    @torch.no_grad()
    def step(self, commands: list[Command]) -> list[Event]:
        shard = self.parallel.shard
        if shard.size > 1 and shard.rank == 0:
            self.parallel.broadcast_bytes(encode_for_ranks(commands))
        self._advance_queue()
        for command in commands:
            self._handle(command)
            self._advance_queue()
        if fault := self._controls.fault:
            self._report(self.pipeline.finish_all("error", fault))
        self._report(self.pipeline.step())
        self.parallel.check()  # a gather that was cut short leaves wrong numbers
        events = self._events
        self._events = []
        return events

    def _report(self, deltas: Iterable[OutputDelta]) -> None:
        for delta in deltas:
            delta.weight_version = self.weights.version
            self._events.append(delta)

    def _handle(self, command: Command) -> None:
        if isinstance(command, Request):
            self._queue.append(command)
        elif isinstance(command, Abort):
            self._abort(command.ids)
        elif isinstance(command, Call) and command.name in QUERIES:
            try:
                result = getattr(self, command.name)(**command.arguments)
                self._events.append(Reply(command.id, result))
            except RequestError as error:
                self._events.append(Reply(command.id, refusal=str(error)))
        elif isinstance(command, Call):
            steps = getattr(self._controls, command.name)(**command.arguments)
            self._queue.append(_PendingControl(command.id, steps))

    def _advance_queue(self) -> None:
        while self._queue:
            first = self._queue[0]
            if isinstance(first, Request):
                self.scheduler.add(first)
            elif not self._advance_control(first):
                return
            self._queue.popleft()

    def _advance_control(self, control: _PendingControl) -> bool:
        """Whether it has ended."""
        reply = Reply(control.call_id)
        try:
            for deltas in control.steps:
                if deltas is None:
                    return False
                self._report(deltas)
        except RequestError as error:
            reply.refusal = str(error)
        self._events.append(reply)
        self.scheduler.admitting = self._controls.admitting
        return True

    def _abort(self, ids: list[int]) -> None:
        for sequence in filter(None, map(self.scheduler.find, ids)):
            self._report([self.scheduler.finish(sequence, "abort")])
        aborted = set(ids)
        queued = self._queue
        self._queue = deque()
        for item in queued:
            if isinstance(item, Request) and item.id in aborted:
                self._report([OutputDelta(item.id, finish="abort")])
            else:
                self._queue.append(item)

    def flush_cache(self) -> None:
        running = len(self.scheduler.running)
        waiting = len(self.scheduler.waiting)
        if running or (waiting and self.scheduler.admitting):
            raise RequestError(
                f"the cache was not flushed: {running} requests are running "
                f"and {waiting} are waiting"
            )
        self.scheduler.cache.flush()

    def load(self, audit: bool = False) -> dict[str, Any]:
        """With `audit`, and only when idle, also count leaked slots. That reads the whole pool."""
        scheduler = self.scheduler
        cache = scheduler.cache
        held_back = sum(isinstance(item, Request) for item in self._queue)
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + held_back,
            "used_tokens": cache.capacity - cache.available,
            "throughput": self.pipeline.log.throughput if scheduler.running else 0.0,
            "leaked_slots": cache.leaked() if audit and not scheduler.running else None,
            "model_path": self.weights.path,
            "weight_version": self.weights.version,
            "paused": self._controls.paused,
            "memory_released": self.pipeline.runner is None,
        }
