"""EAGLE, or NEXTN: DeepSeek's multi-token prediction (MTP) layer.

At position p it reads the served model's hidden state and token p + 1, and guesses token p + 2.
Its keys lie in the slot of p, so the last token of a cached prefix may have those of another
continuation. That can cost a draft, but never a bit.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from deepseek_det_kernels.formats import IN_FLIGHT
from deepseek_det_kernels.transfer import Uploader

from ..runner.model_runner import ModelRunner
from ..runner.mtp_keys import MtpKeys
from ..scheduler.batch import Drafts
from ..scheduler.scheduler import Scheduler
from .drafter import Drafter, Launched, guess, next_pass


class _FirstGuesses(NamedTuple):
    """A guess after each draw of the last step. The commit decides which of them count."""

    rows: np.ndarray
    positions: np.ndarray
    hidden: Tensor


class MtpDrafter(Drafter):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler.table)
        self._window_pages = scheduler.slots.window_pages
        self._first: _FirstGuesses | None = None

    def follow(self, runner: ModelRunner, step: Launched, will_propose: bool) -> None:
        """Launch the layer's first pass, which runs while the host commits the step."""
        table = self.table
        batch = step.batch
        each = batch.inputs.spans.each()
        sampled = each if batch.inputs.wanted is None else batch.logits.each()
        drawing = sampled.take(batch.sites.is_draw)
        next_ids = table.tokens[each.table_rows, each.positions + 1]
        next_ids[drawing.tokens] = IN_FLIGHT
        is_running = table.admission[drawing.table_rows] > 0
        wanted = drawing.take(is_running & ~table.drafting[drawing.table_rows])
        self._first = None
        if not (will_propose and len(wanted.tokens)):
            cast(MtpKeys, runner.mtp_keys).store(step.forward_batch, next_ids, runner.all_hidden)
            return
        is_all_wanted = len(wanted.tokens) == len(next_ids)
        inputs = replace(
            batch.inputs, token_ids=next_ids, wanted=None if is_all_wanted else wanted, prefixes=()
        )
        hidden = runner.draft.run(inputs, runner.all_hidden)
        self._first = _FirstGuesses(wanted.table_rows, wanted.positions + 2, hidden)
        guess(runner.draft, table, *self._first)

    def propose(self, runner: ModelRunner, rows: np.ndarray, room: np.ndarray) -> Drafts:
        table = self.table
        if self._first is None:
            return Drafts(np.zeros_like(room))
        guessed_rows, guessed_positions, hidden = self._first
        guess_of_row = np.full(len(table.length), -1)
        counting = np.flatnonzero(guessed_positions == table.length[guessed_rows])
        guess_of_row[guessed_rows[counting]] = counting
        hidden_rows = guess_of_row[rows]
        counts = room * (hidden_rows >= 0)

        for depth in range(1, counts.max()):
            goes_on = counts > depth
            positions = table.length[rows[goes_on]] + depth - 2
            inputs = next_pass(table, rows[goes_on], positions)
            inputs = replace(inputs, window_pages=self._window_pages(inputs.spans))
            if not np.array_equal(hidden_rows[goes_on], np.arange(len(hidden))):
                hidden = hidden[Uploader(hidden.device)(hidden_rows[goes_on])[0]]
            hidden = runner.draft.run(inputs, hidden)
            hidden_rows = np.cumsum(goes_on) - 1
            guess(runner.draft, table, rows[goes_on], positions + 2, hidden)
        return Drafts(counts)
