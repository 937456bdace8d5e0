"""From logits to tokens and log-probs.

A row's result is a pure function of its logits, its job's settings, the tokens drawn before it and its position.
Everything here is element-wise, an integer sum or a stable sort; the sums of floats are in the kernels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.formats import Cutoffs, Draws

from ..attention.backend import Upload
from ..layers import filters
from ..layers.logprobs import logprobs_at
from ..layers.ops import Ops
from .messages import Entry, Job, Score
from .request import IN_FLIGHT, Request
from .transfer import download

SORTED_ROWS = 128  # sorted at a time, to bound memory


class Row(NamedTuple):
    request: Request
    position: int  # of the token that these logits predict

    @property
    def is_draw(self) -> bool:
        return self.position >= self.request.prompt_length


class Sampled(NamedTuple):
    """On the host once the step is done. Columns of `ids` are the row's token, `top` top ones, then chosen ones."""

    rows: Sequence[Row]
    tokens: Tensor  # -1 where the logits were not finite
    ids: Tensor | None
    logprobs: Tensor | None
    top: int

    def scores(self) -> list[Score | None]:
        if self.ids is None or self.logprobs is None:
            return [None] * len(self.rows)
        logprobs, ids = self.logprobs.numpy(), self.ids.numpy()

        def entries(row: int, first: int, count: int) -> list[Entry]:
            """A row's own columns only, so that one wide request does not slow the others."""
            cells = row, slice(first, first + count)
            return list(zip(logprobs[cells].tolist(), ids[cells].tolist(), strict=True)) if count else []

        scores: list[Score | None] = []
        for row, (logprob, token) in enumerate(zip(logprobs[:, 0].tolist(), ids[:, 0].tolist(), strict=True)):
            job = self.rows[row].request.job
            top, chosen = entries(row, 1, job.top_logprobs), entries(row, 1 + self.top, len(job.chosen_token_ids))
            scores.append((logprob, token, top, chosen) if job.return_logprob else None)
        return scores


def _ragged(lists: Sequence[Sequence[float]], filler: float) -> np.ndarray:
    array = np.full((len(lists), max(map(len, lists))), filler)
    for row, values in zip(array, lists, strict=True):
        row[: len(values)] = values
    return array


def _is_adjusted(job: Job) -> bool:
    penalized = job.frequency_penalty or job.presence_penalty or job.repetition_penalty != 1
    return bool(penalized or job.logit_bias or job.min_new_tokens)


def _is_filtered(job: Job) -> bool:
    return job.temperature > 0 and (job.top_k > 0 or job.top_p < 1 or job.min_p > 0)


def _adjusted(logits: Tensor, rows: Sequence[Row], last_tokens: Tensor, upload: Upload) -> Tensor:
    """Frequency and presence penalties, then repetition, then bias, then the ban on stopping early."""
    vocab, jobs, histories, bans = logits.shape[1], [row.request.job for row in rows], [], []
    for (request, position), job in zip(rows, jobs, strict=True):
        history = request.tokens[len(job.prompt) : position]
        if position > len(request.tokens):
            history.append(IN_FLIGHT)
        histories.append(history)
        bans.append(job.stop_token_ids if position - len(job.prompt) < job.min_new_tokens else [])
    # Short lists are filled with the id of a spare column.
    earlier, table_rows, banned, biased, biases, settings = upload(
        _ragged(histories, vocab),
        np.array([row.request.table_row for row in rows]),
        _ragged(bans, vocab),
        _ragged([[token for token, _ in job.logit_bias] for job in jobs], vocab),
        _ragged([[bias for _, bias in job.logit_bias] for job in jobs], 0.0),
        np.array([(job.frequency_penalty, job.presence_penalty, job.repetition_penalty) for job in jobs], float),
    )
    frequency, presence, repetition = settings.split(1, 1)
    earlier = torch.where(earlier == IN_FLIGHT, last_tokens[table_rows, None], earlier)
    logits = torch.nn.functional.pad(logits, (0, 1))
    counts = torch.zeros_like(logits, dtype=torch.int32).scatter_add_(1, earlier.long(), torch.ones_like(earlier))
    penalized = logits - frequency * counts - presence
    logits = torch.where(counts > 0, torch.where(penalized > 0, penalized / repetition, penalized * repetition), logits)
    logits.scatter_(1, biased.long(), logits.gather(1, biased.long()) + biases)
    return logits.scatter_(1, banned.long(), -torch.inf)[:, :vocab]


def _cutoffs(logits: Tensor, scales: Tensor, jobs: Sequence[Job], upload: Upload) -> Cutoffs:
    top_k = np.array([job.top_k if job.top_k > 0 else logits.shape[1] for job in jobs])
    top_p, min_p = np.array([(job.top_p, job.min_p) for job in jobs], float).T
    return filters.cutoffs(logits, scales, *upload(top_k, top_p, min_p))


def _top_ids(logits: Tensor, count: int) -> Tensor:
    """`topk` leaves ties open, so it gets keys that have none: the logit's rank among floats, then the lower id."""
    bits = (logits + 0.0).view(torch.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long().bitwise_left_shift_(32)
    return keys.sub_(torch.arange(logits.shape[1], device=logits.device)).topk(count).indices


def _draw(ops: Ops, logits: Tensor, rows: Sequence[Row], upload: Upload) -> Tensor:
    jobs = [row.request.job for row in rows]
    temperatures = np.array([job.temperature if row.is_draw else 0 for row, job in zip(rows, jobs, strict=True)], float)
    scales, greedy, seeds, positions, indices = upload(
        1 / np.where(temperatures > 0, temperatures, 1),
        temperatures == 0,
        np.array([job.seed for job in jobs], np.int64).view(np.int32),
        np.array([row.position for row in rows]),
        np.array([job.sample_index for job in jobs]),
    )
    filtered = [index for index in np.flatnonzero(temperatures) if _is_filtered(jobs[index])]
    cutoffs = Cutoffs(torch.full_like(scales, -torch.inf), torch.zeros_like(greedy)) if filtered else None
    while cutoffs and filtered:
        some, filtered = filtered[:SORTED_ROWS], filtered[SORTED_ROWS:]
        (which,) = upload(np.array(some))
        cutoffs.logits[which], cutoffs.ids[which] = _cutoffs(
            logits[which], scales[which], [jobs[i] for i in some], upload
        )
    return ops.draw(logits, Draws(scales, greedy, seeds.view(torch.int64), positions, indices), cutoffs)


def _logprob_temperature(row: Row) -> float:
    job = row.request.job
    return job.logprob_temperature or (row.is_draw and job.temperature) or 1.0


def sample(ops: Ops, logits: Tensor, rows: Sequence[Row], last_tokens: Tensor, upload: Upload) -> Sampled:
    """Draw for output rows and score prompt rows. `logits` is overwritten; `last_tokens` is read, then updated."""
    jobs, is_draw = [row.request.job for row in rows], [row.is_draw for row in rows]
    adjusted = [index for index, job in enumerate(jobs) if is_draw[index] and _is_adjusted(job)]
    if adjusted:
        which, is_plain = upload(
            np.array(adjusted), np.array([jobs[i].logprob_temperature is not None for i in adjusted])
        )
        plain = logits[which]
        logits[which] = _adjusted(plain, [rows[index] for index in adjusted], last_tokens, upload)
    table_rows, targets, scales = upload(
        np.array([row.request.table_row if row.is_draw else 0 for row in rows]),
        np.array([-1 if row.is_draw else row.request.tokens[row.position] for row in rows]),
        1 / np.array([_logprob_temperature(row) for row in rows]),
    )
    tokens = _draw(ops, logits, rows, upload)
    last_tokens[table_rows] = valid = tokens.clamp(min=0)
    if not any(job.return_logprob for job in jobs):
        return Sampled(rows, download(tokens), None, None, 0)

    if adjusted:
        logits[which] = torch.where(is_plain[:, None] > 0, plain, logits[which])
    columns = [torch.where(targets < 0, valid, targets)[:, None].long()]
    if top := max(job.top_logprobs for job in jobs):
        columns.append(torch.cat([_top_ids(part, top) for part in logits.split(SORTED_ROWS)]))
    if any(job.chosen_token_ids for job in jobs):
        columns.append(upload(_ragged([job.chosen_token_ids for job in jobs], 0))[0].long())
    ids = torch.cat(columns, 1)
    return Sampled(rows, download(tokens), download(ids), download(logprobs_at(ops, logits, scales, ids)), top)
