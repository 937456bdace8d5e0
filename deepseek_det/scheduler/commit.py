"""Takes a step's results into the request table, and says what has to be reported."""

import itertools

import numpy as np

from deepseek_det_kernels.attention.plan import offsets, unroll

from ..cache.radix_cache import NOTHING, common_length
from ..sampling.sites import NOT_FINITE
from .batch import Batch, StepResult
from .request import FinishReason, OutputDelta
from .request_table import Sequence
from .scheduler import Scheduler


class _Commit:
    """Arrays named `..._counts` or `is_...` have an entry for each chunk."""

    def __init__(self, scheduler: Scheduler, batch: Batch, result: StepResult) -> None:
        self.scheduler = scheduler
        self.table = scheduler.table
        self.batch = batch
        self.result = result
        self.rows = batch.logits.table_rows
        self.token_ids = np.concatenate([NOTHING, *(draws.token_ids for draws in result.draws)])
        self.chunk_of_site, self.place_in_chunk = unroll(batch.logits.counts)
        # Otherwise the request ended, or was preempted, after this step was launched.
        self.is_live = self.table.admission[self.rows] == batch.admissions
        self.site_counts = batch.logits.counts * self.is_live  # the first sites, which count
        self.computed = batch.inputs.spans.stops - batch.drafts
        self.endings: dict[int, FinishReason] = {}  # by chunk

    def run(self) -> list[OutputDelta]:
        for chunk in np.flatnonzero(self.is_live & self.table.drafting[self.rows]).tolist():
            self._verify_drafts(chunk)
        self._find_errors()
        is_kept = self.place_in_chunk < self.site_counts[self.chunk_of_site]
        drawn = np.flatnonzero(is_kept & self.batch.sites.is_draw)
        self._take_tokens(drawn)
        self._take_logprobs(is_kept)
        self._take_experts()
        self._find_stops(drawn)
        return self._deltas(drawn)

    def _verify_drafts(self, chunk: int) -> None:
        """The draws count up to the first that is not the draft which was computed after it."""
        row = self.rows[chunk]
        request = self.table.sequences[row].request
        sites = slice(*offsets(self.batch.logits.counts)[chunk : chunk + 2])
        draws = self.token_ids[sites][self.batch.sites.is_draw[sites]]
        if not len(draws):
            return
        first = self.computed[chunk] - len(request.prompt)
        matching = common_length(draws, np.array(request.drafts[first : first + len(draws)]))
        stops = np.flatnonzero(np.isin(draws, request.params.stop_token_ids))
        accepted = min(matching, self.batch.drafts[chunk], *stops[:1])
        self.scheduler.accept(row, accepted)
        self.computed[chunk] += accepted
        self.site_counts[chunk] -= self.batch.drafts[chunk] - accepted
        if matching == accepted:
            self.table.drafting[row] = False
            if request.ends_with_drafts:
                self.endings[chunk] = "length"

    def _find_errors(self) -> None:
        for site in np.flatnonzero(self.token_ids == NOT_FINITE).tolist():
            chunk = int(self.chunk_of_site[site])
            if self.place_in_chunk[site] < self.site_counts[chunk]:
                self.site_counts[chunk] = self.place_in_chunk[site]
                self.endings[chunk] = "error"

    def _take_tokens(self, drawn: np.ndarray) -> None:
        table = self.table
        sites = self.batch.sites
        table.tokens[sites.table_rows[drawn], sites.positions[drawn]] = self.token_ids[drawn]
        rows = self.rows[self.is_live]
        done = (self.batch.logits.positions + self.site_counts)[self.is_live]
        table.logits_done[rows] = done
        table.known[rows] = np.maximum(table.known[rows], done + 1)

    def _take_logprobs(self, is_kept: np.ndarray) -> None:
        sites = self.batch.sites
        wanted = np.flatnonzero(sites.settings["return_logprob"])
        found = itertools.chain.from_iterable(draws.token_logprobs() for draws in self.result.draws)
        sequences = self.table.sequences[sites.table_rows[wanted]]
        entries = zip(found, sequences, is_kept[wanted], sites.is_draw[wanted], strict=True)
        for logprobs, sequence, counts, is_draw in entries:
            if counts and is_draw:
                sequence.delta.output_logprobs.append(logprobs)
            elif counts:
                sequence.delta.input_logprobs.append(logprobs)

    def _take_experts(self) -> None:
        experts = self.result.routed_experts
        for chunk, first_position, offset in self.batch.expert_reads:
            if experts is None or not self.is_live[chunk]:
                continue
            sequence = self.table.sequences[self.rows[chunk]]
            start = sequence.experts_reported
            stop = max(int(self.computed[chunk]), start)
            own = experts[offset + start - first_position : offset + stop - first_position]
            sequence.delta.routed_experts += own.ravel().tolist()
            sequence.experts_reported = stop

    def _find_stops(self, drawn: np.ndarray) -> None:
        table = self.table
        for site in drawn[table.stop_users[self.token_ids[drawn]] > 0].tolist():
            if int(self.token_ids[site]) in self.batch.sites.params[site].stop_token_ids:
                self.endings[int(self.chunk_of_site[site])] = "stop"
        is_whole = self.is_live & (self.computed == table.final_length[self.rows])
        for chunk in np.flatnonzero(is_whole).tolist():
            self.endings.setdefault(chunk, "length")

    def _error(self, sequence: Sequence) -> str:
        """Why no token could be drawn."""
        position = int(self.table.logits_done[sequence.row]) + 1
        errors = sequence.constraint.errors if sequence.constraint else {}
        if error := errors.get(position - len(sequence.request.prompt)):
            return f"the grammar failed at position {position}: {error}"
        return f"the model's logits for position {position} are not finite"

    def _deltas(self, drawn: np.ndarray) -> list[OutputDelta]:
        reports = np.zeros_like(self.is_live)
        reports[self.chunk_of_site[drawn]] = True
        reports &= self.table.incremental[self.rows]
        reports[list(self.endings)] = True
        chunks = np.flatnonzero(reports)
        deltas = []
        for chunk, row in zip(chunks.tolist(), self.rows[chunks].tolist(), strict=True):
            sequence = self.table.sequences[row]
            ending = self.endings.get(chunk)
            if ending == "error":
                deltas.append(self.scheduler.finish(sequence, ending, self._error(sequence)))
            elif ending:
                deltas.append(self.scheduler.finish(sequence, ending))
            else:
                deltas.append(self.scheduler.report(sequence))
        return deltas


def commit(scheduler: Scheduler, batch: Batch, result: StepResult) -> list[OutputDelta]:
    """Batches are committed in the order in which they were scheduled."""
    return _Commit(scheduler, batch, result).run()
