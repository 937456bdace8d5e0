"""The engine's loop: take commands in order, run a step, and send what came of them."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from ..cache.manager import CacheManager
from ..config.server_args import ResolvedArgs
from ..errors import RequestError
from ..runner.model_runner import ModelRunner
from ..scheduler.request import OutputDelta, Request
from ..scheduler.request_table import RequestTable
from ..scheduler.scheduler import Scheduler
from .controls import Control, Controls
from .dp_ranks import DpRanks
from .kept_logprobs import LogprobKeeper
from .messages import Abort, Call, Command, DraftLength, Event, Reply, Shutdown, encode_for_ranks
from .pipeline import Pipeline
from .stand_in import Receive, Send, StandIn
from .weight_updates import WeightUpdater

QUERIES = ("flush_cache", "load", "set_vocabulary")  # calls that are answered at once
COMPILE = "compile_grammar"  # answered from another thread. All other calls name a control.


class _PendingControl(NamedTuple):
    call_id: int
    name: str
    control: Control


def _names(queue: Iterable[Request | _PendingControl]) -> list[str]:
    return [item.name for item in queue if isinstance(item, _PendingControl)]


class Core:
    """Every rank runs one, on the same commands. Nothing else may decide a step: no clock.

    With DP attention each keeps only its own group's requests, and controls act on all at once.
    """

    def __init__(self, args: ResolvedArgs, runner: ModelRunner, capacity: int) -> None:
        model = runner.model
        self.args = args
        self.parallel = model.parallel
        longest = min(capacity, args.context_length)
        table = RequestTable(args.max_running_requests, longest, model.config.vocab_size)
        shares_prefixes = not args.disable_radix_cache
        cache = CacheManager(capacity, runner.pool.page, args.max_running_requests, shares_prefixes)
        self.scheduler = Scheduler(cache, table, args.chunked_prefill_size)
        self.pipeline = Pipeline(args, self.scheduler, runner)
        self.weights = WeightUpdater(model, args)
        self._queue: deque[Request | _PendingControl] = deque()  # a waiting control, and all after
        pending = partial(_names, self._queue)
        self._controls = Controls(args, self.pipeline, self.weights, pending, self._report)
        self._events: list[Event] = []
        self._stand_in: StandIn | None = None
        self._keeper = LogprobKeeper() if args.transcript_dir else None
        self.dp_ranks = None
        if self.parallel.requests.size > 1:
            self.dp_ranks = DpRanks(args, self.parallel, self.pipeline)

    def run(self, receive: Receive, send: Send) -> None:
        """Serve until a `Shutdown`."""
        if self.parallel.world.rank == 0:  # the others' commands come by a collective
            self._stand_in = StandIn(receive, send)
            receive = self._stand_in.receive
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
        self._controls.groups.close()
        self.parallel.close(failure)

    @property
    def busy(self) -> bool:
        """Whether a step without commands would do anything."""
        working = self.dp_ranks.were_working if self.dp_ranks else self.pipeline.working
        return working or bool(self._queue)

    @torch.no_grad()
    def step(self, commands: list[Command]) -> list[Event]:
        if self.parallel.world.rank == 0:
            commands = self._lead(commands)
        if self.dp_ranks:
            commands = self.dp_ranks.own(commands)
        self._advance_queue()
        for command in commands:
            # Whether a control may begin is asked of all ranks, so never for one group's request.
            is_held_back = bool(self._queue) and isinstance(command, Request)
            self._handle(command)
            if not is_held_back:
                self._advance_queue()
        if fault := self._controls.fault():
            self._report(self.pipeline.finish_all("error", fault))
        if self.parallel.world.size == 1:
            self._report(self.pipeline.step())
        else:
            self._step_together()
        return self._take_events()

    def _lead(self, commands: list[Command]) -> list[Command]:
        """Add what rank 0 decides for all, and tell the others."""
        if speculator := self.pipeline.speculator:
            if self.dp_ranks:
                length = self.dp_ranks.draft_length
            else:
                length = speculator.budget.choose(len(self.scheduler.running))
            if length != speculator.length:
                commands = [*commands, DraftLength(length)]
        if self.dp_ranks:
            commands = self.dp_ranks.assign(commands)
        if self.parallel.world.size > 1:
            with self.parallel.watched():
                self.parallel.broadcast_bytes(encode_for_ranks(commands))
        return commands

    def _step_together(self) -> None:
        with self.parallel.watched():
            self._report(self.pipeline.step())
            if self.dp_ranks:
                self.pipeline.join_other_ranks()
            self._collect()
        self.parallel.check()  # a gather that was cut short leaves wrong numbers

    def _collect(self) -> None:
        """Bring all output so far to rank 0, so that no later reply overtakes it."""
        if self.dp_ranks:
            self._events = self.dp_ranks.collect(self._events)

    def _take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        if self.dp_ranks:
            self.dp_ranks.note_endings(events)
        return events

    def _report(self, deltas: Iterable[OutputDelta]) -> None:
        for delta in deltas:
            delta.weight_version = self.weights.version
            if self._keeper:
                self._events += self._keeper.take(delta)
            self._events.append(delta)

    def _handle(self, command: Command) -> None:
        if isinstance(command, Request):
            self._queue.append(self._keeper.admit(command) if self._keeper else command)
        elif isinstance(command, DraftLength) and self.pipeline.speculator:
            self.pipeline.speculator.length = command.length
        elif isinstance(command, Abort):
            self._abort(command.ids)
        elif isinstance(command, Call) and command.name in QUERIES:
            try:
                result = getattr(self, command.name)(**command.arguments)
                self._events.append(Reply(command.id, result))
            except RequestError as error:
                self._events.append(Reply(command.id, refusal=str(error)))
        elif isinstance(command, Call) and command.name == COMPILE:
            compiled = self.pipeline.grammars.compiled(**command.arguments)
            compiled.add_done_callback(partial(self._report_compiled, command.id))
        elif isinstance(command, Call):
            self._accept(command)

    def _report_compiled(self, call_id: int, compiled: Future[Any]) -> None:
        error = compiled.exception()
        if self._stand_in:
            self._stand_in.send([Reply(call_id, refusal=str(error) if error else None)])

    def _occupied(self, *arriving: str) -> AbstractContextManager[None]:
        """Around a control's checks and its work, either of which may take minutes."""
        self._collect()
        load = self.load()
        if self._stand_in is None:
            return nullcontext()
        if events := self._take_events():
            self._stand_in.send(events)
        load["pending_controls"] += arriving
        return self._stand_in.answering(load)

    def _accept(self, call: Call) -> None:
        try:
            with self._occupied(call.name):
                control = getattr(self._controls, call.name)(**call.arguments)
        except RequestError as error:
            self._events.append(Reply(call.id, refusal=str(error)))
            return
        if control is None:  # it had nothing to wait for
            self._events.append(Reply(call.id))
            return
        if control.aborts:  # now, or it would wait behind a control that waits for those requests
            self._report(self.pipeline.finish_all("abort"))
            self._abort([item.id for item in self._queue if isinstance(item, Request)])
        self._queue.append(_PendingControl(call.id, call.name, control))

    def _advance_queue(self) -> None:
        while self._queue:
            first = self._queue[0]
            if isinstance(first, Request):
                self.scheduler.add(first, self.pipeline.grammars.constraint(first.params))
            elif first.control.drains and self._is_any_working():
                return
            else:
                self._apply(first)
            self._queue.popleft()

    def _is_any_working(self) -> bool:
        return self.dp_ranks.are_working() if self.dp_ranks else self.pipeline.working

    def _apply(self, pending: _PendingControl) -> None:
        reply = Reply(pending.call_id)
        try:
            with self._occupied():
                reply.result = pending.control.work()
        except RequestError as error:
            reply.refusal = str(error)
        self._collect()
        self._events.append(reply)
        self.scheduler.admitting = self._controls.admitting

    def _abort(self, ids: list[int]) -> None:
        """A control that still waits is withdrawn by its call's id."""
        for sequence in filter(None, map(self.scheduler.find, ids)):
            self._report([self.scheduler.finish(sequence, "abort")])
        aborted = set(ids)
        for _ in range(len(self._queue)):
            item = self._queue.popleft()
            if isinstance(item, Request) and item.id in aborted:
                self._report([OutputDelta(item.id, finish="abort")])
            elif isinstance(item, _PendingControl) and item.call_id in aborted:
                self._events.append(Reply(item.call_id, refusal=f"{item.name} was withdrawn"))
            else:
                self._queue.append(item)

    def set_vocabulary(self, description: str) -> None:
        self.pipeline.grammars.set_vocabulary(description)

    def flush_cache(self) -> None:
        running = len(self.scheduler.running)
        waiting = len(self.scheduler.waiting)
        if self.dp_ranks:
            counts = self.parallel.exchange_integers([running, waiting])
            running, waiting = map(sum, zip(*counts[:: self.parallel.shard.size], strict=True))
        if running or (waiting and self.scheduler.admitting):
            raise RequestError(
                f"the cache was not flushed: {running} requests are running "
                f"and {waiting} are waiting"
            )
        self.scheduler.cache.flush()
        if self.dp_ranks:
            self.dp_ranks.balancer.forget_prefixes()

    def load(self, audit: bool = False) -> dict[str, Any]:
        """With `audit`, and only when idle, also count leaked slots. That reads the whole pool."""
        scheduler = self.scheduler
        cache = scheduler.cache
        held_back = sum(isinstance(item, Request) for item in self._queue)
        load = {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + held_back,
            "used_tokens": cache.capacity - cache.available,
            "throughput": self.pipeline.log.throughput if scheduler.running else 0.0,
            "leaked_slots": cache.leaked() if audit and not scheduler.running else None,
            "model_path": self.weights.origin.model_path,
            "load_format": self.weights.origin.load_format,
            "weight_version": self.weights.version,
            "missing_tensors": len(self.weights.missing),
            "pending_controls": _names(self._queue),
            "paused": self._controls.paused,
            "memory_released": self.pipeline.runner is None,
            "released_tags": sorted(self._controls.lender.lent),
        }
        return self.dp_ranks.total_load(load) if self.dp_ranks else load
