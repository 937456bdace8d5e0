"""A drafter, and the length that its drafts may have from step to step."""

import time

import numpy as np

from ..config.server_args import ResolvedArgs
from ..models.model import Model
from ..runner.model_runner import ModelRunner
from ..scheduler.batch import Batch, Drafts, Reservation
from ..scheduler.scheduler import UNCHUNKED_BATCH, Scheduler
from .budget import DraftBudget
from .drafter import Drafter, Launched
from .dspark import DsparkDrafter
from .mtp import MtpDrafter
from .ngram import NgramDrafter
from .standalone import StandaloneDrafter


def _make_drafter(args: ResolvedArgs, scheduler: Scheduler, model: Model) -> Drafter:
    if args.speculative_algorithm == "DSPARK":
        return DsparkDrafter(scheduler, model)
    if args.speculative_algorithm == "NGRAM":
        return NgramDrafter(scheduler.table)
    if args.speculative_algorithm == "STANDALONE":
        chunk_size = scheduler.chunk_size if scheduler.chunk_size > 0 else UNCHUNKED_BATCH
        return StandaloneDrafter(scheduler.table, scheduler.cache.capacity, chunk_size)
    return MtpDrafter(scheduler)


class Speculator:
    """Drafts follow committed tokens, so while `length` is not 0, a step is committed at once.

    The host's work then overlaps the drafter's passes, whose tokens stay on the device.
    """

    def __init__(self, args: ResolvedArgs, scheduler: Scheduler, model: Model) -> None:
        self.drafter = _make_drafter(args, scheduler, model)
        self.budget = DraftBudget(args.most_drafts)
        self.length = 0  # rank 0's budget sets it, on every rank
        self._is_prepared = False  # whether the last step was run for drafts to follow
        self._last_kind: int | None = None
        self._last_commit = 0.0

    @property
    def next_length(self) -> int:
        """The most drafts that a decode of the next step may have."""
        return self.length if self._is_prepared else 0

    def propose(self, runner: ModelRunner, reserved: Reservation) -> Drafts | None:
        if not reserved.room.any():
            return None
        return self.drafter.propose(runner, reserved.decodes, reserved.room)

    def follow(self, runner: ModelRunner, step: Launched) -> None:
        self._is_prepared = self.length > 0
        self.drafter.follow(runner, step, will_propose=self._is_prepared)

    def observe(self, batch: Batch, accepted: np.ndarray) -> None:
        """Hear how many drafts each decode of a committed batch had accepted."""
        now = time.perf_counter()
        is_usual = batch.decodes == len(batch.drafts) and batch.draft_length == self.length
        kind = batch.draft_length if is_usual else None
        is_timed = is_usual and kind == self._last_kind
        seconds = now - self._last_commit if is_timed else None
        self.budget.observe(batch.draft_length, accepted, seconds)
        self._last_kind = kind
        self._last_commit = now
