"""One step of the engine. Each stage hands the next a record:

reserve ─Reservation→ draft ─Drafts→ schedule ─Batch→ agree ─GraphKey→ prepare ─ForwardBatch→
forward ─hidden states→ sample ─StepResult→ commit ─OutputDeltas→
"""

import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ..config.server_args import ResolvedArgs
from ..runner.forward_batch import ForwardBatch
from ..runner.model_runner import ModelRunner
from ..sampling.grammars import Grammars
from ..scheduler.batch import Batch, constrained_runs, learn_drafts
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


class _Forwarded(NamedTuple):
    """A step whose forward pass has been launched."""

    batch: Batch
    forward_batch: ForwardBatch
    hidden: Tensor


class Pipeline:
    def __init__(self, args: ResolvedArgs, scheduler: Scheduler, runner: ModelRunner) -> None:
        self.scheduler = scheduler
        self.runner: ModelRunner | None = runner  # None while its memory is released
        self.log = BatchLog(args.decode_log_interval)
        self.grammars = Grammars(runner.model.config.vocab_size)
        self.speculator: Speculator | None = None
        if args.speculative_algorithm:
            self.speculator = Speculator(args, scheduler, runner.model)
        self._overlap = not args.disable_overlap_schedule
        self._in_flight: Launched | None = None
        self._spare_seconds = deque([0.0], maxlen=4)  # that the host had in the last steps
        self._slept = 0.0

    @property
    def working(self) -> bool:
        scheduler = self.scheduler
        can_admit = scheduler.waiting and scheduler.admitting
        return bool(self._in_flight or scheduler.running or can_admit)

    def step(self) -> list[OutputDelta]:
        """Launch a step. While the device runs its forward pass, commit the step before."""
        runner = self.runner
        if runner is None:
            return self._commit()
        with _step_mode(runner):
            forwarded = self._schedule_and_forward(runner)
            deltas = self._commit()
            if forwarded is None:
                self._spare_seconds.append(0.0)
                return deltas
            self._in_flight = self._sample(runner, forwarded)
        if not self._overlap or (self.speculator and self.speculator.length):
            deltas += self._commit()
        return deltas

    def _schedule_and_forward(self, runner: ModelRunner) -> _Forwarded | None:
        speculator = self.speculator
        reserved = self.scheduler.reserve(speculator.next_length if speculator else 0)
        drafts = speculator.propose(runner, reserved) if speculator else None
        batch = self.scheduler.schedule(reserved, drafts)
        if batch is None:
            return None
        graph_key = runner.agree(batch.inputs)
        forward_batch = runner.prepare(batch.inputs, graph_key)
        drawn = runner.download_drawn() if drafts and drafts.are_on_device else None
        hidden = runner.forward(forward_batch)
        self.log.note(batch, self.scheduler, graphed=graph_key is not None)
        if drawn:
            learn_drafts(self.scheduler.table, batch, drawn.wait())
        return _Forwarded(batch, forward_batch, hidden)

    def _sample(self, runner: ModelRunner, forwarded: _Forwarded) -> Launched:
        batch, forward_batch, hidden = forwarded
        masks = None
        if batch.sites.settings["grammar"].any():
            runs = constrained_runs(self.scheduler.table, batch)
            masks = self.grammars.masks(runs, batch.sites.size)
        launched = Launched(batch, forward_batch, runner.sample(batch, hidden, masks))
        if self.speculator:
            self.speculator.follow(runner, launched)
        return launched

    def _commit(self) -> list[OutputDelta]:
        due = self._in_flight
        if due is None:
            return []
        self._in_flight = None
        started = time.perf_counter()
        result = due.result.wait()
        waited = time.perf_counter() - started
        was_late = waited < MARGIN_SECONDS / 4
        self._spare_seconds.append(0.0 if was_late else self._slept + waited)
        deltas, accepted = commit(self.scheduler, due.batch, result)
        if self.speculator:
            self.speculator.observe(due.batch, accepted)
            self.log.note_drafts(due.batch, accepted)
        return deltas

    def join_other_ranks(self) -> None:
        """End a step of DP attention, in which other ranks' tokens may still need this rank."""
        if self.runner:
            with _step_mode(self.runner):
                self.runner.join_other_ranks()

    def wait_for_arrivals(self) -> None:
        """Let most of the step in flight pass, so that what arrives meanwhile joins the next.

        That saves a newcomer a whole step. The clock decides only when commands are taken.
        """
        seconds = min(self._spare_seconds) * (1 - MARGIN_SHARE) - MARGIN_SECONDS
        has_next_step = self._in_flight and not self.scheduler.waiting
        self._slept = max(seconds, 0.0) if has_next_step else 0.0
        if self._slept:
            time.sleep(self._slept)

    def finish_all(self, reason: FinishReason, error: str = "") -> list[OutputDelta]:
        scheduler = self.scheduler
        sequences = [*scheduler.running.values(), *scheduler.waiting.values()]
        return [scheduler.finish(sequence, reason, error) for sequence in sequences]
