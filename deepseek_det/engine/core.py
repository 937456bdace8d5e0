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
from . import calls
from .control.busy_responder import BusyResponder, Receive, Send
from .control.controls import Controls, Work
from .control.weight_updates import WeightUpdater
from .dp_ranks import AttentionGroups, DpAttentionGroups
from .kept_logprobs import LogprobKeeper
from .messages import Abort, Call, Command, DraftLength, Event, Reply, Shutdown, encode_for_ranks
from .pipeline import Pipeline


class _WaitingControl(NamedTuple):
    call_id: int
    control: calls.Control
    work: Work


class Core:
    """Every rank runs a core, on the same commands. Nothing else, not a clock, may decide a step.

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
        self.scheduler = Scheduler(cache, table, args.chunked_prefill_size, runner.cone)
        self.pipeline = Pipeline(args, self.scheduler, runner)
        self.weights = WeightUpdater(model, args)
        self.dp_groups = AttentionGroups(self.pipeline)
        if self.parallel.requests.size > 1:
            self.dp_groups = DpAttentionGroups(self.pipeline, args, self.parallel)
        self._queue: deque[Request | _WaitingControl] = deque()  # a waiting control, and all after
        self._controls = Controls(args, self.pipeline, self.weights, self._report)
        self._events: list[Event] = []
        self._responder: BusyResponder | None = None
        self._keeper = LogprobKeeper() if args.transcript_dir else None

    def run(self, receive: Receive, send: Send) -> None:
        """Serve until a `Shutdown`."""
        if self.parallel.world.rank == 0:  # the others' commands come from this rank
            self._responder = BusyResponder(receive, send)
            receive = self._responder.receive
        while True:
            self.pipeline.wait_for_arrivals()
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
        return self.dp_groups.were_working or bool(self._queue)

    @torch.no_grad()
    def step(self, commands: list[Command]) -> list[Event]:
        with self.parallel.watched():
            if self.parallel.world.rank == 0:
                commands = self._broadcast_commands(commands)
            self._take_commands(commands)
            if fault := self._controls.fault():
                self._report(self.pipeline.finish_all("error", fault))
            self._report(self.pipeline.step())
            self.dp_groups.end_step()
            self._collect()
        self.parallel.check()  # a gather that was cut short leaves wrong numbers
        return self._take_events()

    def _broadcast_commands(self, commands: list[Command]) -> list[Command]:
        """Add what rank 0 decides for all, and tell the others."""
        speculator = self.pipeline.speculator
        if speculator and (length := self.dp_groups.draft_length()) != speculator.length:
            commands = [*commands, DraftLength(length)]
        commands = self.dp_groups.assign(commands)
        if self.parallel.world.size > 1:
            self.parallel.broadcast_bytes(encode_for_ranks(commands))
        return commands

    def _take_commands(self, commands: list[Command]) -> None:
        self._advance_queue()
        for command in self.dp_groups.own(commands):
            # Whether a control may begin is asked of all ranks, so never for one group's request.
            is_held_back = bool(self._queue) and isinstance(command, Request)
            self._handle(command)
            if not is_held_back:
                self._advance_queue()

    def _collect(self) -> None:
        """Bring all output so far to rank 0, so that no later reply overtakes it."""
        self._events = self.dp_groups.collect(self._events)

    def _take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        self.dp_groups.note_endings(events)
        return events

    def _report(self, deltas: Iterable[OutputDelta]) -> None:
        for delta in deltas:
            delta.weight_version = self.weights.version
            if self._keeper:
                self._events += self._keeper.take(delta)
            self._events.append(delta)

    def _handle(self, command: Command) -> None:
        match command:
            case Request():
                self._queue.append(self._keeper.admit(command) if self._keeper else command)
            case DraftLength(length) if self.pipeline.speculator:
                self.pipeline.speculator.length = length
            case Abort(ids):
                self._abort(ids)
            case Call(call_id, asked):
                try:
                    self._take_call(call_id, asked)
                except RequestError as error:
                    self._events.append(Reply(call_id, refusal=str(error)))

    def _take_call(self, call_id: int, asked: calls.AnyQuery | calls.AnyControl) -> None:
        reply = Reply(call_id)
        match asked:
            case calls.GetLoad(audit):
                reply.load = self.load(audit)
            case calls.FlushCache():
                self.flush_cache()
            case calls.HashWeights(names):
                reply.digests = self._controls.digests(names)
                reply.weights = self.weights.origin
            case calls.SetVocabulary(description):
                self.pipeline.grammars.set_vocabulary(description)
            case calls.CompileGrammar(grammar, forget):
                compiled = self.pipeline.grammars.compiled(grammar, forget)
                compiled.add_done_callback(partial(self._report_compiled, call_id))
                return
            case _:
                with self._answering_load(asked):
                    work = self._controls.accept(asked, self._waiting_controls())
                if work:
                    self._enqueue(_WaitingControl(call_id, asked, work))
                    return
        self._events.append(reply)

    def _report_compiled(self, call_id: int, compiled: Future[Any]) -> None:
        """Reply that a grammar is compiled. The compiler's thread calls this."""
        error = compiled.exception()
        if self._responder:
            self._responder.send([Reply(call_id, refusal=str(error) if error else None)])

    def _waiting_controls(self) -> list[calls.Control]:
        return [item.control for item in self._queue if isinstance(item, _WaitingControl)]

    def _answering_load(self, *arriving: calls.Control) -> AbstractContextManager[None]:
        """Go on answering `GetLoad` during a control's checks or work, which may take minutes."""
        self._collect()
        load = self.load()
        if self._responder is None:
            return nullcontext()
        if events := self._take_events():
            self._responder.send(events)
        load["pending_controls"] += [control.name() for control in arriving]
        return self._responder.answering(load)

    def _enqueue(self, waiting: _WaitingControl) -> None:
        # The abort cannot wait its turn, as an earlier control may be waiting for those requests.
        if waiting.control.abort_all_requests:
            self._report(self.pipeline.finish_all("abort"))
            self._abort([item.id for item in self._queue if isinstance(item, Request)])
        self._queue.append(waiting)

    def _advance_queue(self) -> None:
        while self._queue:
            first = self._queue[0]
            if isinstance(first, Request):
                self.scheduler.add(first, self.pipeline.grammars.constraint(first.params))
            elif first.work.drains and self.dp_groups.are_working():
                return
            else:
                self._apply(first)
            self._queue.popleft()

    def _apply(self, waiting: _WaitingControl) -> None:
        reply = Reply(waiting.call_id)
        try:
            with self._answering_load():
                reply.trace = waiting.work.run()
        except RequestError as error:
            reply.refusal = str(error)
        reply.weights = self.weights.origin
        self._collect()
        self._events.append(reply)
        self.scheduler.admitting = self._controls.admitting

    def _abort(self, ids: list[int]) -> None:
        """End these requests. A control that still waits is withdrawn by its call's id."""
        for sequence in filter(None, map(self.scheduler.find, ids)):
            self._report([self.scheduler.finish(sequence, "abort")])
        aborted = set(ids)
        for _ in range(len(self._queue)):
            item = self._queue.popleft()
            if isinstance(item, Request) and item.id in aborted:
                self._report([OutputDelta(item.id, finish="abort")])
            elif isinstance(item, _WaitingControl) and item.call_id in aborted:
                refusal = f"{item.control.name()} was withdrawn"
                self._events.append(Reply(item.call_id, refusal=refusal))
            else:
                self._queue.append(item)

    def flush_cache(self) -> None:
        scheduler = self.scheduler
        running, waiting = self.dp_groups.totals(len(scheduler.running), len(scheduler.waiting))
        if running or (waiting and scheduler.admitting):
            raise RequestError(
                f"the cache was not flushed: {running} requests are running "
                f"and {waiting} are waiting"
            )
        scheduler.cache.flush()
        self.dp_groups.forget_prefixes()

    def load(self, audit: bool = False) -> dict[str, Any]:
        """Return the state that /get_load shows. `audit` is as in `GetLoad`."""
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
            "pending_controls": [control.name() for control in self._waiting_controls()],
            "paused": self._controls.paused,
            "memory_released": self.pipeline.runner is None,
            "released_tags": sorted(self._controls.memory.released),
        }
        return self.dp_groups.total_load(load)
