"""The step: schedule, prepare, forward, sample, commit. Each stage hands the next a record."""

import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext

import torch

from ..config.server_args import ResolvedArgs
from ..runner.model_runner import ModelRunner
from ..sampling.grammars import Grammars
from ..scheduler.batch import Batch, constrained_runs
from ..scheduler.commit import commit
from ..scheduler.request import FinishReason, OutputDelta
from ..scheduler.scheduler import Scheduler
from ..speculation.drafter import Launched
from ..speculation.speculator import Speculator
from .batch_log import BatchLog

# Of a step's spare time, this share and these seconds are left for launching the next one.
MARGIN_SHARE = 0.2
MARGIN_SECONDS = 0.002


def _step_mode(runner: ModelRunner) -> AbstractContextManager[object]:
    """On a CPU, torch's bookkeeping for each small operation is a good part of a step."""
    return torch.inference_mode() if runner.model.device.type == "cpu" else nullcontext()


class Pipeline:
    def __init__(self, args: ResolvedArgs, scheduler: Scheduler, runner: ModelRunner) -> None:
        self.scheduler = scheduler
        self.runner: ModelRunner | None = runner  # None while its memory is lent
        self.log = BatchLog(args.decode_log_interval)
        self.grammars = Grammars(runner.model.config.vocab_size)
        self.speculator = Speculator(args, scheduler) if args.speculative_algorithm else None
        self._overlap = not args.disable_overlap_schedule
        self._in_flight: Launched | None = None
        self._spare_seconds = deque([0.0], maxlen=4)  # that the host had in the last steps
        self._lingered = 0.0

    @property
    def working(self) -> bool:
        scheduler = self.scheduler
        can_admit = scheduler.waiting and scheduler.admitting
        return bool(self._in_flight or scheduler.running or can_admit)

    def step(self) -> list[OutputDelta]:
        """With overlap, the device runs this step while the host commits the one before."""
        runner = self.runner
        if runner is None:
            return self._commit_in_flight()
        with _step_mode(runner):
            drafting = self.speculator.drafting(runner) if self.speculator else None
            batch = self.scheduler.schedule(drafting)
            if batch is not None:
                return self._run(runner, batch)
        deltas = self._commit_in_flight()
        self._spare_seconds.append(0.0)
        return deltas

    def keep_step(self) -> None:
        """After each step of DP attention: other ranks' tokens may still need this one."""
        if self.runner:
            with _step_mode(self.runner):
                self.runner.keep_step()

    def _run(self, runner: ModelRunner, batch: Batch) -> list[OutputDelta]:
        forward_batch = runner.prepare(batch.inputs)
        hidden = runner.forward(forward_batch)
        self.log.note(batch, self.scheduler, graphed=forward_batch.graph_key is not None)
        deltas = []
        masks = None
        if batch.sites.settings["grammar"].any():  # while the device runs the forward pass
            deltas += self._commit_in_flight()
            runs = constrained_runs(self.scheduler.table, batch)
            masks = self.grammars.masks(runs, batch.sites.size)
        launched = Launched(batch, forward_batch, runner.sample(batch, hidden, masks))
        if self.speculator:
            self.speculator.follow(runner, launched)
        deltas += self._commit_in_flight()
        self._in_flight = launched
        if not self._overlap or (self.speculator and self.speculator.length):
            deltas += self._commit_in_flight()
        return deltas

    def _commit_in_flight(self) -> list[OutputDelta]:
        due = self._in_flight
        if due is None:
            return []
        self._in_flight = None
        started = time.perf_counter()
        result = due.result.wait()
        waited = time.perf_counter() - started
        was_late = waited < MARGIN_SECONDS / 4
        self._spare_seconds.append(0.0 if was_late else self._lingered + waited)
        deltas, accepted = commit(self.scheduler, due.batch, result)
        if self.speculator:
            self.speculator.observe(due.batch, accepted)
            self.log.note_drafts(due.batch, accepted)
        return deltas

    def linger(self) -> None:
        """Let most of the step in flight pass, so that what arrives meanwhile joins the next.

        That saves a newcomer a whole step. The clock decides only when commands are taken.
        """
        seconds = min(self._spare_seconds) * (1 - MARGIN_SHARE) - MARGIN_SECONDS
        has_next_step = self._in_flight and not self.scheduler.waiting
        self._lingered = max(seconds, 0.0) if has_next_step else 0.0
        if self._lingered:
            time.sleep(self._lingered)

    def finish_all(self, reason: FinishReason, error: str = "") -> list[OutputDelta]:
        scheduler = self.scheduler
        sequences = [*scheduler.running.values(), *scheduler.waiting.values()]
        return [scheduler.finish(sequence, reason, error) for sequence in sequences]
