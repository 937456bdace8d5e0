"""The engine's loop: receive, schedule, launch, collect."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from ..errors import RequestError
from ..server_args import ServerArgs
from .batch_log import BatchLog
from .controls import Controls, Waiting
from .messages import Abort, Call, Command, Event, Job, Reply, Shutdown, Update
from .radix_cache import RadixCache
from .ranks import Ranks
from .request import Request
from .runner import Launched, Runner
from .scheduler import Scheduler
from .updates import Weights


class Core:
    """Every rank runs one, on the same commands. Nothing else may decide a step, a clock least of all."""

    def __init__(self, args: ServerArgs, runner: Runner, capacity: int, ranks: Ranks | None = None) -> None:
        self.args, self.ranks = args, ranks or Ranks()
        self.runner: Runner | None = runner  # None while its memory is lent
        cache = RadixCache(capacity, enabled=not args.disable_radix_cache)
        self.scheduler = Scheduler(cache, args.max_running_requests or 1, args.chunked_prefill_size or -1)
        self.weights = Weights(runner.model, args, self.ranks)
        self._controls = Controls(self, self.weights)
        # A `Call` names one of these, which answer at once, or a method of `Controls`. RequestError refuses it.
        self._queries: dict[str, Callable[..., Any]] = {"flush_cache": self.flush_cache, "load": self.load}
        self._line: deque[Job | tuple[int, Waiting]] = deque()  # a control that waits, and what came after it
        self._log = BatchLog(args.decode_log_interval)
        self._in_flight: Launched | None = None
        self._events: list[Event] = []
        # On a CPU, torch's bookkeeping for each small operation is a good part of a step.
        self._launching: Callable[[], Any] = torch.inference_mode if args.device == "cpu" else nullcontext

    def run(self, receive: Callable[[bool], list[Command]], send: Callable[[list[Event]], None]) -> None:
        """Serve until a `Shutdown`. `receive(wait)` returns the commands that have arrived."""
        while True:
            commands = receive(not self.busy)
            if any(isinstance(command, Shutdown) for command in commands):
                return
            events = self.step(commands)
            del commands  # they may hold a trainer's tensors
            if events:
                send(events)

    def close(self, failure: str | None = None) -> None:
        self.runner = None  # NCCL cannot close while a graph holds one of its gathers
        self.ranks.close(failure)

    @property
    def working(self) -> bool:
        scheduler = self.scheduler
        return bool(self._in_flight or scheduler.running or (scheduler.waiting and scheduler.admitting))

    @property
    def busy(self) -> bool:
        """Whether a step without commands would do anything."""
        return self.working or bool(self._line)

    @torch.no_grad()
    def step(self, commands: list[Command]) -> list[Event]:
        self.ranks.announce(commands)
        self._advance_line()
        for command in commands:
            self._handle(command)
        if fault := self._controls.fault:
            self.finish_all("error", fault)
        batch, launched = self.scheduler.schedule(), None
        if batch.chunks and self.runner:
            with self._launching():
                launched = self.runner.launch(batch)
            self._log.note(batch, self.scheduler, launched.graphed)
        if not self.args.disable_overlap_schedule:  # read the step before while the device runs this one
            launched, self._in_flight = self._in_flight, launched
        if launched:
            self._collect(launched)
        self.ranks.check()  # a gather that was cut short leaves wrong numbers
        events, self._events = self._events, []
        return events

    def _handle(self, command: Command) -> None:
        if isinstance(command, Job):
            self._line.append(command)
        elif isinstance(command, Abort):
            self._abort(command.ids)
        elif isinstance(command, Call) and command.name in self._queries:
            try:
                self._events.append(Reply(command.id, self._queries[command.name](**command.arguments)))
            except RequestError as error:
                self._events.append(Reply(command.id, refusal=str(error)))
        elif isinstance(command, Call):
            self._line.append((command.id, getattr(self._controls, command.name)(**command.arguments)))
        self._advance_line()

    def _advance_line(self) -> None:
        while self._line:
            if isinstance(first := self._line[0], Job):
                self.scheduler.add(Request(first))
            else:
                try:
                    return next(first[1])
                except StopIteration:
                    self._events.append(Reply(first[0]))
                except RequestError as error:
                    self._events.append(Reply(first[0], refusal=str(error)))
                self.scheduler.admitting = self._controls.admitting
            self._line.popleft()

    def _abort(self, ids: list[int]) -> None:
        for request in filter(None, map(self.scheduler.find, ids)):
            self._finish(request, "abort")
        line, self._line, aborted = self._line, deque(), set(ids)
        for item in line:
            if isinstance(item, Job) and item.id in aborted:
                self._events.append(Update(item.id, weight_version=self.weights.version, finish="abort"))
            else:
                self._line.append(item)

    def finish_all(self, reason: str, error: str = "") -> None:
        for request in [*self.scheduler.running.values(), *self.scheduler.waiting.values()]:
            request.update.error = error
            self._finish(request, reason)

    def _collect(self, launched: Launched) -> None:
        launched.wait()
        for request, experts in launched.experts:
            request.update.routed_experts += experts.flatten().tolist()
        for sampled in launched.sampled:
            for row, token, score in zip(sampled.rows, sampled.tokens.tolist(), sampled.scores(), strict=True):
                request = row.request
                if request.finished:  # it stopped, or was aborted, after this step was launched
                    continue
                if token < 0:
                    request.update.error = f"the model's logits for position {row.position} are not finite"
                    self._finish(request, "error")
                    continue
                if score:
                    (request.update.output_scores if row.is_draw else request.update.input_scores).append(score)
                if row.is_draw:
                    self._accept(request, token)
        for request, _, stop, _ in launched.batch.chunks:
            if request.finished:
                continue
            if stop == request.final_length:
                self._finish(request, "length")
            elif request.incremental and (len(request.tokens) > request.reported or request.update.token_ids):
                self._report(request)

    def _accept(self, request: Request, token: int) -> None:
        (request.update.token_ids if request.replays else request.tokens).append(token)
        if token in request.stop_ids:
            self._finish(request, "stop")

    def _finish(self, request: Request, reason: str) -> None:
        self.scheduler.finish(request)
        request.update.finish = reason
        self._report(request)

    def _report(self, request: Request) -> None:
        update, request.update = request.update, Update(request.job.id)
        update.token_ids += request.tokens[request.reported :]
        request.reported = len(request.tokens)
        update.cached_tokens, update.retractions = request.cached_tokens, request.retractions
        update.weight_version = self.weights.version
        self._events.append(update)

    def flush_cache(self) -> None:
        running, waiting = len(self.scheduler.running), len(self.scheduler.waiting)
        if running or (waiting and self.scheduler.admitting):
            raise RequestError(f"the cache was not flushed: {running} requests are running and {waiting} are waiting")
        self.scheduler.cache.flush()

    def load(self, audit: bool = False) -> dict[str, Any]:
        """With `audit`, and only when idle, also count leaked slots; that reads the whole pool's bookkeeping."""
        scheduler, cache = self.scheduler, self.scheduler.cache
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + sum(isinstance(item, Job) for item in self._line),
            "used_tokens": cache.capacity - cache.available,
            "throughput": self._log.throughput if scheduler.running else 0.0,
            "leaked_slots": cache.leaked() if audit and not scheduler.running else None,
            "model_path": self.weights.path,
            "weight_version": self.weights.version,
            "paused": self._controls.paused,
            "memory_released": self.runner is None,
        }
