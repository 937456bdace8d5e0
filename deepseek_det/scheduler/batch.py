"""The records of a scheduled step, and `make_batch`, which lays one out."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deepseek_det_kernels.attention.plan import Spans, offsets, unroll
from deepseek_det_kernels.formats import IN_FLIGHT

from ..sampling.grammars import ConstrainedRun
from ..sampling.sites import Draws, SampleSites
from .request_table import RequestTable
from .windows import WindowPlanner


class Chunk(NamedTuple):
    """A request's part of a step: the next of its known tokens, then guesses at those to come."""

    table_row: int
    known: int
    drafts: int = 0


class Reservation(NamedTuple):
    """The running requests at the start of a step. Their latest draws now have slots."""

    decodes: np.ndarray  # the table rows that have one new token
    room: np.ndarray  # for each of those, how many drafts have slots
    draft_length: int  # the most room that a decode might have got
    prefills: np.ndarray  # the other table rows that have tokens to compute
    has_preempted: bool


class Drafts(NamedTuple):
    """A drafter's guesses for the decodes of a reservation."""

    counts: np.ndarray
    token_ids: np.ndarray | int = IN_FLIGHT  # row after row, unless they are still on the device

    @property
    def are_on_device(self) -> bool:
        return isinstance(self.token_ids, int)


class CachedPrefix(NamedTuple):
    table_row: int
    slots: np.ndarray


@dataclass(frozen=True)
class ModelInputs:
    """What the model computes."""

    spans: Spans
    token_ids: np.ndarray  # for each token, as are the slots
    slots: np.ndarray
    wanted: Spans | None = None  # the tokens whose hidden states are read; None for all
    prefixes: tuple[CachedPrefix, ...] = ()  # of the requests that join with this step
    # [tokens, 2]: the window page of a token's page, and of the page before. If the pool has
    # window pages, None lets a lone sequence take them in order.
    window_pages: np.ndarray | None = None
    # If some tokens lie before a cone: for each, how many of the last layers' outputs nothing
    # reads. It enters only the first of those layers, as its windows in the others are not filled.
    idle_layers: np.ndarray | None = None


class ExpertsRead(NamedTuple):
    """A chunk's share of the slots whose routed experts a step reads."""

    chunk: int
    first_position: int
    offset: int


@dataclass(frozen=True, kw_only=True)
class Batch:
    inputs: ModelInputs  # a span for each chunk
    decodes: int  # how many of the chunks, from the first, are decodes
    draft_length: int  # the most drafts that a decode might have had
    # For each chunk:
    admissions: np.ndarray  # the request's number, which differs once its table row is reused
    drafts: np.ndarray  # how many of its tokens are drafts
    awaited: np.ndarray  # whether its request waits for the commit, to learn where it goes on
    logits: Spans  # the tokens whose logits are sampled; a run may be empty
    sites: SampleSites  # a site is a position whose logits are sampled or scored
    expert_slots: np.ndarray
    expert_reads: list[ExpertsRead]


class StepResult(NamedTuple):
    draws: list[Draws]  # which between them cover the batch's sites
    routed_experts: np.ndarray | None  # for the batch's `expert_slots`


def sample_sites(table: RequestTable, logits: Spans) -> SampleSites:
    each = logits.each()
    rows = each.table_rows
    positions = each.positions + 1
    return SampleSites(
        table_rows=rows,
        positions=positions,
        prompt_lengths=table.prompt_length[rows],
        token_ids=table.tokens[rows, positions],
        context_hashes=table.context_hash[rows],
        hashed_lengths=table.known[rows],
        settings=table.settings.take(rows),
        params=table.params[rows],
    )


def _expert_reads(table: RequestTable, spans: Spans) -> tuple[np.ndarray, list[ExpertsRead]]:
    """Plan the reads of routed experts. Each starts at the first token that is not reported."""
    slots = [np.zeros(0, np.int32)]
    reads = []
    offset = 0
    for chunk in np.flatnonzero(table.wants_experts[spans.table_rows]).tolist():
        row = spans.table_rows[chunk]
        first = table.sequences[row].experts_reported
        slots.append(table.slots[row, first : spans.positions[chunk] + spans.counts[chunk]])
        reads.append(ExpertsRead(chunk, first, offset))
        offset += len(slots[-1])
    return np.concatenate(slots), reads


def constrained_runs(table: RequestTable, batch: Batch) -> list[ConstrainedRun]:
    """The sites that grammars constrain. The step before must have been committed."""
    logits = batch.logits
    rows = logits.table_rows
    first_draws = np.maximum(logits.positions + 1, table.prompt_length[rows])
    counts = np.minimum(logits.stops + 1 - first_draws, logits.counts)
    is_live = table.admission[rows] == batch.admissions
    chunks = np.flatnonzero(table.settings["grammar"][rows] & is_live & (counts > 0))
    columns = (rows, table.prompt_length[rows], logits.stops, np.cumsum(logits.counts), counts)
    return [
        ConstrainedRun(
            constraint=table.sequences[row].constraint,
            output=table.tokens[row, start:stop],
            sites=range(sites_stop - count, sites_stop),
        )
        for row, start, stop, sites_stop, count in np.stack(columns, 1)[chunks].tolist()
    ]


def learn_drafts(table: RequestTable, batch: Batch, drawn: np.ndarray) -> None:
    """Enter the drafts that only the device had, from a copy of its recent draws."""
    decodes = batch.inputs.spans.take(slice(batch.decodes))
    owners, steps = unroll(decodes.counts - 1)
    rows = decodes.table_rows[owners]
    positions = decodes.positions[owners] + 1 + steps
    table.tokens[rows, positions] = drawn[rows, positions % drawn.shape[1]]


def make_batch(
    table: RequestTable,
    reserved: Reservation,
    draft_counts: np.ndarray,
    chunks: list[Chunk],
    prefixes: list[CachedPrefix],
    windows: WindowPlanner | None,
) -> Batch:
    """Lay out the decodes and then the chunks, and move the table on past them."""
    count = len(reserved.decodes)
    columns = np.zeros((len(Chunk._fields), count + len(chunks)), np.int64)
    rows, known, drafts = columns
    rows[:count] = reserved.decodes
    known[:count] = 1
    drafts[:count] = draft_counts
    if chunks:
        columns.T[count:] = chunks
    starts = table.computed[rows]
    computed = starts + known
    # The next step need not wait for a plain draw. After drafts, it must learn how many held.
    draws = (computed == table.length[rows]) & (computed < table.final_length[rows])
    awaited = draws & (table.drafting[rows] | (drafts > 0))
    spans = Spans(offsets(known + drafts)[:-1], known + drafts, starts, rows)
    first_logits = table.next_logits[rows]
    logit_counts = np.maximum(np.minimum(spans.stops, table.logits_stop[rows]) - first_logits, 0)
    logits = Spans(spans.tokens + first_logits - starts, logit_counts, first_logits, rows)
    each = spans.each()
    is_all_wanted = logit_counts.sum() == len(each.tokens)
    inputs = ModelInputs(
        spans=spans,
        token_ids=table.tokens[each.table_rows, each.positions],
        slots=table.slots[each.table_rows, each.positions],
        wanted=None if is_all_wanted else logits.take(logit_counts > 0),
        prefixes=tuple(prefixes),
        window_pages=windows.assign(each) if windows else None,
        idle_layers=windows.idle_layers(spans) if windows else None,
    )
    expert_slots, expert_reads = _expert_reads(table, spans)
    batch = Batch(
        inputs=inputs,
        decodes=count,
        draft_length=reserved.draft_length,
        awaited=awaited,
        admissions=table.admission[rows],
        drafts=drafts,
        logits=logits,
        sites=sample_sites(table, each if is_all_wanted else logits),
        expert_slots=expert_slots,
        expert_reads=expert_reads,
    )

    table.computed[rows] = computed
    table.next_logits[rows] = first_logits + logit_counts
    goes_on = rows[draws & ~awaited]
    table.tokens[goes_on, table.length[goes_on]] = IN_FLIGHT
    table.length[goes_on] += 1
    return batch
