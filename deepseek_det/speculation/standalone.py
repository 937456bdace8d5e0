"""STANDALONE: a smaller model with the same vocabulary. It keeps its keys in the same slots."""

import numpy as np
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans, offsets

from ..runner.model_runner import ModelRunner
from ..scheduler.batch import Drafts, ModelInputs
from ..scheduler.request_table import RequestTable
from .drafter import Drafter, Launched, guess, next_pass, one_token_each


class StandaloneDrafter(Drafter):
    """The draft model reads tokens only when drafts are wanted, and costs nothing otherwise."""

    def __init__(self, table: RequestTable, slots: int, chunk_size: int) -> None:
        super().__init__(table)
        self._chunk_size = chunk_size
        self._is_read = np.zeros(slots + 1, bool)  # whether a slot has this model's keys too

    def follow(self, runner: ModelRunner, step: Launched, will_propose: bool) -> None:
        """Slots that have a new token are unread, unless this step's drafts came from them."""
        batch = step.batch
        counts = batch.inputs.spans.counts
        is_drafted = np.arange(len(counts)) < batch.decodes
        is_drafted &= batch.drafts > 0
        self._is_read[batch.inputs.slots] = np.repeat(is_drafted, counts)
        last_tokens = batch.inputs.spans.tokens + counts - 1
        self._is_read[batch.inputs.slots[last_tokens]] = False  # no pass reads the last draft

    def _read(self, draft: ModelRunner, spans: Spans) -> Tensor:
        """Returns the hidden state of each span's last token."""
        table = self.table
        spans = spans._replace(tokens=offsets(spans.counts)[:-1])
        each = spans.each()
        cells = each.table_rows, each.positions
        last = one_token_each(spans.table_rows, spans.stops - 1)
        wanted = last._replace(tokens=spans.tokens + spans.counts - 1)
        inputs = ModelInputs(spans, table.tokens[cells], table.slots[cells], wanted)
        self._is_read[inputs.slots] = True
        return draft.run(inputs)

    def _catch_up(self, draft: ModelRunner, rows: np.ndarray) -> Tensor:
        """Read each row through its last token."""
        table = self.table
        lengths = table.length[rows]
        self._is_read[table.slots[rows, lengths - 1]] = False
        starts = np.zeros_like(lengths)
        share = max(self._chunk_size // len(rows), 1)
        for index, row in enumerate(rows.tolist()):
            start = int(self._is_read[table.slots[row, : lengths[index]]].argmin())
            while lengths[index] - start > share:
                stop = min(start + self._chunk_size, lengths[index] - 1)
                self._read(draft, Spans.single(start, stop, row))
                start = stop
            starts[index] = start
        return self._read(draft, Spans(starts, lengths - starts, starts, rows))

    def propose(self, runner: ModelRunner, rows: np.ndarray, room: np.ndarray) -> Drafts:
        table = self.table
        draft = runner.draft
        rows_with_room = rows[room > 0]
        hidden = self._catch_up(draft, rows_with_room)
        guess(draft, table, rows_with_room, table.length[rows_with_room], hidden)
        for depth in range(1, room.max()):
            going_on = rows[room > depth]
            positions = table.length[going_on] + depth - 1
            hidden = draft.run(next_pass(table, going_on, positions))
            guess(draft, table, going_on, positions + 1, hidden)
        return Drafts(room)
