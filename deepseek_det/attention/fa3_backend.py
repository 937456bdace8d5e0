"""`fa3`: FlashAttention 3, on Hopper.

FA3 keeps its bits only when it does not split a sequence's keys, which leaves most of the GPU idle behind a long
context. Deterministic mode therefore does the splitting: each segment of keys, with the queries that see it, goes to
FA3 as a sequence of its own, and the results are merged left to right.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention_plan import Spans, unroll
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.launch import power_of_two
from deepseek_det_kernels.merge import merge_segments, repeat_queries

from .backend import TABLE_ALIGNMENT, Attend, Backend, Upload, offsets, pad_rows
from .fa3_calls import Copier, Pager, Segments, Sequences, attend_expanded

SLAB_BYTES = 2**30  # of repeated queries and unmerged results at a time, or at most twice that


class _Slab(NamedTuple):
    """Some tokens of a prefill, with their earlier segments."""

    rows: slice
    queries: Callable[[Operands], Operands]
    keys: Sequences | Segments
    merges: Tensor


def _sequences(upload: Upload, rows: np.ndarray, keys: np.ndarray, queries: np.ndarray, causal: bool) -> Sequences:
    page_rows, key_counts, query_offsets = upload(rows, keys, offsets(queries))
    return Sequences(page_rows, key_counts, query_offsets, int(queries.max()), causal)


def _slab_output(operands: Operands) -> Tensor:
    """Slabs grow along a prompt. Rounded sizes keep the allocator from caching a block for each."""
    shape = torch.Size((*operands.q.shape[:-1], operands.v.shape[-1]))
    return operands.q.new_empty(power_of_two(shape.numel()))[: shape.numel()].view(shape)


def _repeated(operands: Operands, tokens: Tensor) -> Operands:
    q, q_rot = repeat_queries(operands.q, operands.q_rot, tokens)
    return operands._replace(q=q, q_rot=q_rot)


def _broadcast(operands: Operands, tokens: slice | int, times: int) -> Operands:
    """The same queries for each of several segments, without a copy."""
    q, q_rot = operands.q[tokens], None if operands.q_rot is None else operands.q_rot[tokens]
    return operands._replace(
        q=q.expand(times, *q.shape), q_rot=None if q_rot is None else q_rot.expand(times, *q_rot.shape)
    )


class Fa3Backend(Backend):
    # Part of the numerics. FA3 pads a lone MLA query to 64 rows, so a segment takes long however idle the GPU is.
    # Late queries are mostly decoded, few at a time, and get segments of half the length.
    segment, late = 1024, 8192
    own_call_rows = 16384  # (query, head, segment) triples from which a run fills the GPU, and gets a call of its own
    copy_rows = 32768  # (query, head) pairs of one sequence from which it pays to copy its earlier latents together

    def plan(self, spans: Spans, upload: Upload, graphed: bool = False) -> Attend:
        lengths = spans.positions + spans.counts
        if self.deterministic and lengths.max() > self.segment:
            pager = Pager(self.table.view(-1, self.segment // 2), splits=1)
            if graphed or (spans.counts.max() == 1 and self.fits_graph(spans)):
                return self._plan_decode(pager, spans, upload, graphed)
            return self._plan_prefill(pager, spans, upload)
        width = self.segment if self.deterministic else power_of_two(int(lengths.max()), TABLE_ALIGNMENT)
        upload(np.zeros((0, width), int))  # no data: its shape tells a graph which width it was captured for
        pager = Pager(self.table[:, :width], splits=1 if self.deterministic else 0)
        sequences = _sequences(upload, spans.table_rows, lengths, spans.counts, causal=True)
        return lambda operands: pager.attend(operands, sequences)[0]

    def fits_graph(self, spans: Spans) -> bool:
        """Decodes go in one call, and those that share a long prefix can have more segments than a slab holds."""
        segments = spans.counts * ((spans.positions + spans.counts) // self._lengths(spans))
        return not self.deterministic or segments.sum() <= self._slab_rows

    @property
    def _slab_rows(self) -> int:
        shape = self.shape
        return SLAB_BYTES // (shape.heads * (2 * shape.value_dim + shape.key_dim) * self.dtype.itemsize)

    def _lengths(self, runs: Spans) -> np.ndarray:
        """Of the segments that each run's first query cuts all its keys into."""
        return np.where((runs.positions >= self.late) & self.shape.is_latent, self.segment // 2, self.segment)

    def _page_rows(self, runs: Spans, segments: np.ndarray) -> np.ndarray:
        """The two halves of each segment. A short one names its only half twice."""
        half = self.segment // 2
        halves = self._lengths(runs) // half
        first = runs.table_rows * (self.table.shape[1] // half) + segments * halves
        return np.stack([first, first + halves - 1], 1)

    def _plan_decode(self, pager: Pager, spans: Spans, upload: Upload, graphed: bool) -> Attend:
        """One call: each token with its last segment, then with each earlier one."""
        count, lengths = len(spans.tokens), self._lengths(spans)
        earlier = spans.positions // lengths
        owners, segments = unroll(earlier)
        # (token, keys - 1, page rows), so that padding attends to the one key of the padding row
        pieces = np.concatenate(
            [
                np.column_stack([spans.tokens, spans.positions % lengths, self._page_rows(spans, earlier)]),
                np.column_stack([owners, lengths[owners] - 1, self._page_rows(spans.take(owners), segments)]),
            ]
        )
        if graphed:
            pieces = pad_rows(pieces, count + power_of_two(len(owners), 8))
        sequences = _sequences(upload, pieces[:, 2:], pieces[:, 1] + 1, np.ones(len(pieces), int), causal=False)
        tokens, merges = upload(pieces[:, 0], np.stack([count + offsets(earlier)[:-1], 0 * earlier + 1, earlier], 1))

        def attend(operands: Operands) -> Tensor:
            queries = _broadcast(operands, 0, len(tokens)) if count == 1 else _repeated(operands, tokens)
            results = pager.attend(queries, sequences)
            merge_segments(results, results, merges, results[0][:count])
            return results[0][:count]

        return attend

    def _plan_prefill(self, pager: Pager, spans: Spans, upload: Upload) -> Attend:
        """A causal call for the queries' own segments, then slabs of queries with their earlier segments."""
        slab_rows = self._slab_rows
        runs = spans.cut(self.segment, at_positions=True)
        runs = runs.cut(self._lengths(runs), at_positions=True)
        runs = runs.cut(np.maximum(slab_rows // (runs.positions // self._lengths(runs) + 1), 1))
        earlier, own_keys = np.divmod(runs.positions, self._lengths(runs))
        own = _sequences(upload, self._page_rows(runs, earlier), own_keys + runs.counts, runs.counts, causal=True)

        is_large = earlier * runs.counts * self.shape.heads >= self.own_call_rows
        slabs: list[_Slab] = []
        for table_row in np.unique(runs.table_rows[is_large]):
            slabs += self._own_slabs(runs.take(is_large & (runs.table_rows == table_row)), upload)
        earlier = np.where(is_large, 0, earlier)
        numbers = np.maximum(np.cumsum(earlier * runs.counts) - 1, 0) // slab_rows
        for number in np.unique(numbers[earlier > 0]):
            first, last = np.flatnonzero((numbers == number) & (earlier > 0))[[0, -1]]
            slabs.append(self._shared_slab(runs.take(slice(first, last + 1)), earlier[first : last + 1], upload))

        def attend(operands: Operands) -> Tensor:
            (out, lse), copier = pager.attend(operands, own), Copier(operands)
            for rows, queries, keys, merges in slabs:
                slab = queries(operands)
                if isinstance(keys, Segments):
                    results = copier.attend(slab, keys, _slab_output(slab))
                else:
                    results = pager.attend(slab, keys, _slab_output(slab))
                merge_segments(results, (out[rows], lse[:, rows]), merges, out[rows])
                del slab, results  # or two slabs would be held at once
            return out

        return attend

    def _own_slabs(self, runs: Spans, upload: Upload) -> Iterator[_Slab]:
        """One for each run of one sequence."""
        lengths = self._lengths(runs)
        slots = self.table[int(runs.table_rows[0]), : int((runs.positions // lengths * lengths).max())]
        copies = self.shape.is_latent and runs.counts.sum() * self.shape.heads >= self.copy_rows
        for index, length in enumerate(lengths.tolist()):
            run = runs.take(slice(index, index + 1))
            first, count, earlier = int(run.tokens[0]), int(run.counts[0]), int(run.positions[0]) // length
            page_rows, merges = upload(
                self._page_rows(run, np.arange(earlier))[:, : 2 * length // self.segment],
                np.stack([np.arange(count), np.full(count, count), np.full(count, earlier)], 1),
            )
            keys = Segments(slots, earlier, length) if copies else Sequences(page_rows, None, None, None, False)
            rows = slice(first, first + count)
            yield _Slab(rows, partial(_broadcast, tokens=rows, times=earlier), keys, merges)

    def _shared_slab(self, runs: Spans, earlier: np.ndarray, upload: Upload) -> _Slab:
        owners, segments = unroll(earlier)
        pieces = runs.take(owners)
        keys = self._lengths(pieces)
        sequences = _sequences(upload, self._page_rows(pieces, segments), keys, pieces.counts, causal=False)
        piece_of_row, steps = unroll(pieces.counts)
        run_of_token, places = unroll(runs.counts)
        layout = np.stack([offsets(earlier * runs.counts)[:-1], runs.counts, earlier], 1)[run_of_token]
        layout[:, 0] += places
        tokens, merges = upload(pieces.tokens[piece_of_row] + steps, layout)
        first = int(runs.tokens[0])
        return _Slab(slice(first, first + len(merges)), partial(_repeated, tokens=tokens), sequences, merges)

    def plan_expanded(self, spans: Spans, upload: Upload) -> Attend:
        lengths = spans.positions + spans.counts
        starts = upload(offsets(spans.counts), offsets(lengths))
        return partial(attend_expanded, starts, (int(spans.counts.max()), int(lengths.max())))
