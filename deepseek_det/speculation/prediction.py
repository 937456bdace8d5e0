"""EAGLE, or NEXTN: DeepSeek's prediction layer.

At position p it reads the served model's hidden state and token p + 1, and guesses token p + 2.
Its keys lie in the slot of p, so the last token of a cached prefix may have those of another
continuation. That can cost a draft, but never a bit.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.transfer import Uploader

from ..runner.model_runner import ModelRunner
from ..scheduler.batch import ModelInputs
from ..scheduler.scheduler import Scheduler
from .drafter import Drafter, Guesses, Launched, guess, next_pass, write_guesses


class _Followed(NamedTuple):
    """A guess behind each draw of the last step. The commit decides which of them count."""

    guesses: Guesses
    hidden: Tensor


class PredictionDrafter(Drafter):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler.table)
        self._window_pages = scheduler.window_pages
        self._followed: _Followed | None = None

    def _next_tokens(self, step: Launched, each: Spans, drawing: np.ndarray) -> Tensor:
        """For each token of the step: the one that the step draws, or else the known one."""
        parts = [draws.on_device for draws in step.result.result.draws]
        if len(parts) == 1 and len(drawing) == len(each.tokens):
            return parts[0]
        known = self.table.tokens[each.table_rows, each.positions + 1].clip(0)
        sites = np.flatnonzero(step.batch.sites.is_draw)
        upload = Uploader(step.forward_batch.slots.device)
        token_ids, tokens, draws = upload(known, drawing, sites)
        if len(sites):
            token_ids[tokens] = torch.cat(parts)[draws]
        return token_ids

    def follow(self, runner: ModelRunner, step: Launched, will_propose: bool) -> None:
        """The layer's pass runs while the host commits the step."""
        table = self.table
        draft = runner.draft
        inputs = step.batch.inputs
        drawing = step.batch.logits.each().take(step.batch.sites.is_draw)
        token_ids = self._next_tokens(step, inputs.spans.each(), drawing.tokens)
        wanted = drawing.take(~table.drafting[drawing.table_rows])
        self._followed = None
        if not (will_propose and len(wanted.tokens)):
            draft.store(step.forward_batch, token_ids, runner.all_hidden)
            return
        is_all_wanted = len(wanted.tokens) == len(inputs.slots)
        batch = draft.prepare(
            replace(inputs, wanted=None if is_all_wanted else wanted, prefixes=())
        )
        batch.token_ids[: batch.size] = token_ids
        hidden = draft.forward(batch, runner.all_hidden)
        guesses = guess(draft, table, wanted.table_rows, wanted.positions + 2, hidden)
        self._followed = _Followed(guesses, hidden)

    def propose(self, runner: ModelRunner, rows: np.ndarray, room: np.ndarray) -> np.ndarray:
        table = self.table
        if self._followed is None:
            return np.zeros_like(room)
        guesses, hidden = self._followed
        site_of_row = np.full(len(table.length), -1)
        counting = np.flatnonzero(guesses.positions == table.length[guesses.rows])
        site_of_row[guesses.rows[counting]] = counting
        sites = site_of_row[rows]
        room = room * (sites >= 0)
        table.tokens[rows, table.length[rows]] = guesses.token_ids()[sites]

        draft = runner.draft
        chain = []
        for depth in range(1, room.max()):
            going_on = rows[room > depth]
            positions = table.length[going_on] + depth - 2
            inputs = next_pass(table, going_on, positions)
            if depth == 1:
                inputs = ModelInputs(
                    inputs.spans, table.tokens[going_on, positions + 1], inputs.slots
                )
            inputs = replace(inputs, window_pages=self._window_pages(inputs.spans))
            (kept,) = Uploader(hidden.device)(sites[room > depth])
            hidden = draft.forward(draft.prepare(inputs), hidden[kept])
            sites = np.cumsum(room > depth) - 1
            chain.append(guess(draft, table, going_on, positions + 2, hidden))
        write_guesses(table, chain)
        return room
