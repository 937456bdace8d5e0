"""Takes a step's results into the request table, and says what has to be reported."""

import itertools
from typing import NamedTuple

import numpy as np

from deepseek_det_kernels.attention.plan import offsets, unroll
from deepseek_det_kernels.context_hash import hash_terms

from ..cache.radix_tree import NOTHING
from ..sampling.sites import NOT_FINITE
from .batch import Batch, StepResult
from .request import FinishReason, OutputDelta
from .request_table import Sequence
from .scheduler import Scheduler


class Committed(NamedTuple):
    deltas: list[OutputDelta]
    accepted: np.ndarray  # drafts, for each of the batch's decodes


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
        self.accepted = np.zeros(len(self.rows), int)
        self.endings: dict[int, FinishReason] = {}  # by chunk

    def run(self) -> Committed:
        if self.batch.awaited.any():
            self._verify_drafts()
        self._find_errors()
        is_kept = self.place_in_chunk < self.site_counts[self.chunk_of_site]
        drawn = np.flatnonzero(is_kept & self.batch.sites.is_draw)
        self._take_tokens(drawn)
        if np.count_nonzero(self.batch.sites.settings["return_logprob"]):
            self._take_logprobs(is_kept)
        self._take_experts()
        self._find_stops(drawn)
        return Committed(self._deltas(drawn), self.accepted[: self.batch.decodes])

    def _stops(self, sites: np.ndarray) -> list[int]:
        """Those of the sites that drew one of their request's stop tokens."""
        candidates = sites[self.table.stop_users[self.token_ids[sites]] > 0].tolist()
        params = self.batch.sites.params
        return [site for site in candidates if self.token_ids[site] in params[site].stop_token_ids]

    def _verify_drafts(self) -> None:
        """The draws count up to the first that is not the draft which was computed after it."""
        batch = self.batch
        sites = batch.sites
        depths = sites.positions - self.computed[self.chunk_of_site]
        drafted = np.flatnonzero((depths >= 0) & (depths < batch.drafts[self.chunk_of_site]))
        drafts = self.table.tokens[sites.table_rows[drafted], sites.positions[drafted]]
        wrong = drafted[self.token_ids[drafted] != drafts]
        last = [*wrong.tolist(), *self._stops(drafted)]
        self.accepted = batch.drafts * self.is_live
        np.minimum.at(self.accepted, self.chunk_of_site[last], depths[last])
        self.computed += self.accepted
        self.site_counts -= (batch.drafts - self.accepted) * self.is_live

        chunks = np.flatnonzero(batch.awaited & self.is_live)
        self.scheduler.accept(self.rows[chunks], self.accepted[chunks])
        decodes = chunks[chunks < batch.decodes]
        self.table.draft_counts[self.rows[decodes], 0] += batch.drafts[decodes]
        self.table.draft_counts[self.rows[decodes], 1] += self.accepted[decodes]
        last_sites = offsets(batch.logits.counts)[:-1] + self.site_counts - 1
        for chunk in chunks[self.table.drafting[self.rows[chunks]]].tolist():
            self._check_own_drafts(chunk, int(self.token_ids[last_sites[chunk]]))

    def _check_own_drafts(self, chunk: int, last_draw: int) -> None:
        """A request's own drafts go on as long as every draw has been one of them."""
        row = self.rows[chunk]
        request = self.table.sequences[row].request
        index = self.computed[chunk] - len(request.prompt)
        if request.drafts[index : index + 1] != [last_draw]:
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
        owners = sites.table_rows[drawn]
        positions = sites.positions[drawn]
        token_ids = self.token_ids[drawn]
        table.tokens[owners, positions] = token_ids
        np.add.at(table.context_hash, owners, hash_terms(token_ids, positions))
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
        for site in self._stops(drawn):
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
        reports = np.zeros(len(self.rows), bool)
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


def commit(scheduler: Scheduler, batch: Batch, result: StepResult) -> Committed:
    """Batches are committed in the order in which they were scheduled."""
    return _Commit(scheduler, batch, result).run()
