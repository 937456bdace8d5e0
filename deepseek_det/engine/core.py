"""The engine's loop: receive, schedule, launch, collect."""

from collections.abc import Callable
from typing import Any

import torch

from ..errors import RequestError
from ..server_args import ServerArgs
from .batch_log import BatchLog
from .messages import Abort, Call, Command, Event, Job, Reply, Shutdown, Update
from .radix_cache import RadixCache
from .request import Request
from .runner import Launched, Runner
from .scheduler import Scheduler


class Core:
    def __init__(self, args: ServerArgs, runner: Runner, capacity: int) -> None:
        self.args, self.runner = args, runner
        cache = RadixCache(capacity, enabled=not args.disable_radix_cache)
        self.scheduler = Scheduler(cache, args.max_running_requests or 1, args.chunked_prefill_size or -1)
        self.weight_version = args.weight_version
        # What a `Call` may name. A control refuses by raising RequestError.
        self.controls: dict[str, Callable[..., Any]] = {"flush_cache": self.flush_cache, "load": self.load}
        self._log = BatchLog(args.decode_log_interval)
        self._in_flight: Launched | None = None
        self._events: list[Event] = []

    def run(self, receive: Callable[[bool], list[Command]], send: Callable[[list[Event]], None]) -> None:
        """Serve until a `Shutdown`. `receive(wait)` returns the commands that have arrived."""
        while True:
            commands = receive(not self.busy)
            if any(isinstance(command, Shutdown) for command in commands):
                return
            if events := self.step(commands):
                send(events)

    @property
    def busy(self) -> bool:
        scheduler = self.scheduler
        return bool(self._in_flight or scheduler.running or (scheduler.waiting and scheduler.admitting))

    @torch.no_grad()
    def step(self, commands: list[Command]) -> list[Event]:
        for command in commands:
            self._handle(command)
        batch, launched = self.scheduler.schedule(), None
        if batch.chunks:
            launched = self.runner.launch(batch)
            self._log.note(batch, self.scheduler, launched.graphed)
        if not self.args.disable_overlap_schedule:  # read the step before while the device runs this one
            launched, self._in_flight = self._in_flight, launched
        if launched:
            self._collect(launched)
        events, self._events = self._events, []
        return events

    def _handle(self, command: Command) -> None:
        if isinstance(command, Job):
            self.scheduler.add(Request(command))
        elif isinstance(command, Abort):
            for request in filter(None, map(self.scheduler.find, command.ids)):
                self._finish(request, "abort")
        elif isinstance(command, Call):
            try:
                self._events.append(Reply(command.id, self.controls[command.name](**command.arguments)))
            except RequestError as error:
                self._events.append(Reply(command.id, refusal=str(error)))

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
            elif request.job.incremental and request.update.token_ids:
                self._report(request)

    def _accept(self, request: Request, token: int) -> None:
        request.update.token_ids.append(token)
        if request.job.replay is None:
            request.tokens.append(token)
        if token in request.stop_ids:
            self._finish(request, "stop")

    def _finish(self, request: Request, reason: str) -> None:
        self.scheduler.finish(request)
        request.update.finish = reason
        self._report(request)

    def _report(self, request: Request) -> None:
        update, request.update = request.update, Update(request.job.id)
        update.cached_tokens, update.retractions = request.cached_tokens, request.retractions
        update.weight_version = self.weight_version
        self._events.append(update)

    def flush_cache(self) -> None:
        running, waiting = len(self.scheduler.running), len(self.scheduler.waiting)
        if running or waiting:
            raise RequestError(f"the cache was not flushed: {running} requests are running and {waiting} are waiting")
        self.scheduler.cache.flush()

    def load(self, audit: bool = False) -> dict[str, Any]:
        """With `audit`, and only when idle, also count leaked slots; that reads the whole pool's bookkeeping."""
        scheduler, cache = self.scheduler, self.scheduler.cache
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "used_tokens": cache.capacity - cache.available,
            "throughput": self._log.throughput if scheduler.running else 0.0,
            "leaked_slots": cache.leaked() if audit and not scheduler.running else None,
        }
