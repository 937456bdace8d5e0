"""`fa3`: FlashAttention 3, on Hopper.

FA3 keeps its bits only when it does not split a sequence's keys, which leaves most of the GPU idle
behind a long context. Deterministic mode therefore does the splitting: each segment of keys, with
the queries that see it, goes to FA3 as a sequence of its own, and the results are merged left to
right.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import SPREAD_HEADS, SPREAD_KEYS, Spans, offsets, unroll
from deepseek_det_kernels.launch import ceil_div, has_hopper_kernels, power_of_two
from deepseek_det_kernels.transfer import Uploader

from ..config.model_config import AttentionConfig
from .backend import TABLE_ALIGNMENT, AttentionPlan, Backend, pad_rows
from .fa3_calls import Pager, Ragged, Segments, Sequences, spread_has_fa3s_bits
from .fa3_plans import (
    DecodePlan,
    ExpandedPlan,
    OwnSlab,
    PrefillPlan,
    SharedSlab,
    SpreadPlan,
    WholePlan,
)

SLAB_BYTES = 2**30  # of repeated queries and unmerged results at a time, or at most twice that


def _sequences(
    upload: Uploader, rows: np.ndarray, keys: np.ndarray, queries: np.ndarray, causal: bool
) -> Sequences:
    page_rows, key_counts, query_offsets = upload(rows, keys, offsets(queries))
    return Sequences(page_rows, key_counts, query_offsets, int(queries.max()), causal)


def _merge_layout(earlier: np.ndarray) -> np.ndarray:
    """For results that hold each token's last segment, then each token's earlier ones."""
    return np.stack([len(earlier) + offsets(earlier)[:-1], np.ones_like(earlier), earlier], 1)


class _SpreadLayout(NamedTuple):
    """It holds until a token starts another block of keys, but for each last block's length."""

    key: object
    blocks: np.ndarray
    segments: np.ndarray
    merges: np.ndarray
    last_blocks: np.ndarray  # by token


class Fa3Backend(Backend):
    # Part of the numerics. FA3 pads a lone MLA query to 64 rows, so a segment takes long however
    # idle the GPU is. Late queries are mostly decoded, few at a time, and get half the length.
    segment = 1024
    late = 8192
    # (query, head, segment) triples from which a run fills the GPU, and gets a call of its own.
    own_call_rows = 16384
    # (query, head) pairs of one sequence from which it pays to copy its earlier latents together.
    copy_rows = 32768
    # (block of keys, tile of heads) pairs up to which a decode is spread,
    # where that has FA3's bits.
    spread_blocks = 512
    spread_tiles = 32  # and the most tiles of heads, over all its tokens
    _spread: _SpreadLayout | None = None  # the last step's

    def __init__(
        self, shape: AttentionConfig, table: Tensor, dtype: torch.dtype, deterministic: bool
    ) -> None:
        super().__init__(shape, table, dtype, deterministic)
        can_spread = shape.is_latent and has_hopper_kernels(table.device)
        if not (can_spread and spread_has_fa3s_bits(dtype, table.device)):
            self.spread_blocks = 0

    def plan(self, spans: Spans, upload: Uploader, graphed: bool = False) -> AttentionPlan:
        tiles = ceil_div(self.shape.heads, SPREAD_HEADS)
        blocks = int((spans.positions // SPREAD_KEYS + 1).sum())
        is_few = len(spans.counts) * tiles <= self.spread_tiles and spans.counts.max() == 1
        if is_few and blocks * tiles <= self.spread_blocks:
            return self._plan_spread(spans, upload, graphed)
        longest = int(spans.stops.max())
        if self.deterministic and longest > self.segment:
            pager = Pager(self.table.view(-1, self.segment // 2), splits=1)
            if graphed or (spans.counts.max() == 1 and self.fits_graph(spans)):
                return self._plan_decode(pager, spans, upload, graphed)
            return self._plan_prefill(pager, spans, upload)
        width = self.segment if self.deterministic else power_of_two(longest, TABLE_ALIGNMENT)
        pager = Pager(self.table[:, :width], splits=1 if self.deterministic else 0)
        sequences = _sequences(upload, spans.table_rows, spans.stops, spans.counts, causal=True)
        return WholePlan(pager, sequences)

    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        query_offsets, key_offsets = upload(offsets(spans.counts), offsets(spans.stops))
        queries = Ragged(query_offsets, int(spans.counts.max()))
        return ExpandedPlan(queries, Ragged(key_offsets, int(spans.stops.max())))

    def fits_graph(self, spans: Spans) -> bool:
        """Decodes go in one call. Behind a long shared prefix, they may outgrow a slab."""
        segments = spans.counts * (spans.stops // self._lengths(spans))
        return not self.deterministic or segments.sum() <= self._slab_rows

    @property
    def _slab_rows(self) -> int:
        shape = self.shape
        row_bytes = shape.heads * (shape.query_dim + shape.output_dim) * self.dtype.itemsize
        return SLAB_BYTES // row_bytes

    def _lengths(self, runs: Spans) -> np.ndarray:
        """Of the segments that each run's first query cuts all its keys into."""
        is_late = (runs.positions >= self.late) & self.shape.is_latent
        return np.where(is_late, self.segment // 2, self.segment)

    def _page_rows(self, runs: Spans, segments: np.ndarray) -> np.ndarray:
        """The two halves of each segment. A short one names its only half twice."""
        half = self.segment // 2
        halves = self._lengths(runs) // half
        first = runs.table_rows * (self.table.shape[1] // half) + segments * halves
        return np.stack([first, first + halves - 1], 1)

    def _plan_spread(self, spans: Spans, upload: Uploader, graphed: bool) -> SpreadPlan:
        whole_blocks, last_key = np.divmod(spans.positions, SPREAD_KEYS)
        key = graphed, spans.table_rows.tolist(), whole_blocks.tolist()
        if self._spread is None or self._spread.key != key:
            self._spread = self._spread_layout(key, spans, graphed)
        _, blocks, segments, merges, last_blocks = self._spread
        growth = last_key + 1 - blocks[last_blocks, 3]
        blocks[last_blocks, 3] += growth
        segments[: len(growth), 3] += growth
        return SpreadPlan(self.table, *upload(blocks, segments, merges))

    def _spread_layout(self, key: object, spans: Spans, graphed: bool) -> _SpreadLayout:
        count = len(spans.tokens)
        lengths = self._lengths(spans)
        earlier, last_key = np.divmod(spans.positions, lengths)
        owners, numbers = unroll(earlier)
        keys = np.concatenate([last_key + 1, lengths[owners]])
        owners = np.concatenate([np.arange(count), owners])
        starts = np.concatenate([earlier, numbers]) * lengths[owners]
        runs = Spans(spans.tokens[owners], keys, starts, spans.table_rows[owners])
        block_counts = -(-keys // SPREAD_KEYS)
        segments = np.stack([offsets(block_counts)[:-1], runs.table_rows, starts, keys], 1)
        segment_of_block, places = unroll(block_counts)
        runs = runs.take(segment_of_block)
        skipped = places * SPREAD_KEYS
        own_keys = np.minimum(runs.counts - skipped, SPREAD_KEYS)
        blocks = np.stack([runs.tokens, runs.table_rows, runs.positions + skipped, own_keys], 1)
        if graphed:  # the count of blocks decides both sizes, so that there are few graphs
            segment_blocks = ceil_div(self.segment, SPREAD_KEYS)
            if earlier.any():
                blocks = pad_rows(blocks, power_of_two(len(blocks), 4 * segment_blocks))
                segments = pad_rows(segments, count + 2 * len(blocks) // segment_blocks)
            else:
                blocks = pad_rows(blocks, count * segment_blocks)
        last_blocks = block_counts[:count].cumsum() - 1
        return _SpreadLayout(key, blocks, segments, _merge_layout(earlier), last_blocks)

    def _plan_decode(
        self, pager: Pager, spans: Spans, upload: Uploader, graphed: bool
    ) -> DecodePlan:
        count = len(spans.tokens)
        lengths = self._lengths(spans)
        earlier, last_key = np.divmod(spans.positions, lengths)
        owners, segments = unroll(earlier)
        # (token, keys - 1, page rows), so that padding attends to the one key of the padding row
        last_pieces = [spans.tokens, last_key, self._page_rows(spans, earlier)]
        earlier_pieces = [
            owners,
            lengths[owners] - 1,
            self._page_rows(spans.take(owners), segments),
        ]
        pieces = np.concatenate([np.column_stack(last_pieces), np.column_stack(earlier_pieces)])
        if graphed:
            pieces = pad_rows(
                pieces, count + power_of_two(len(owners), max(power_of_two(count) // 4, 8))
            )
        one_each = np.ones(len(pieces), int)
        sequences = _sequences(upload, pieces[:, 2:], pieces[:, 1] + 1, one_each, causal=False)
        tokens, merges = upload(pieces[:, 0], _merge_layout(earlier))
        return DecodePlan(pager, sequences, tokens, merges)

    def _plan_prefill(self, pager: Pager, spans: Spans, upload: Uploader) -> PrefillPlan:
        slab_rows = self._slab_rows
        runs = spans.cut(self.segment, at_positions=True)
        runs = runs.cut(self._lengths(runs), at_positions=True)
        runs = runs.cut(np.maximum(slab_rows // (runs.positions // self._lengths(runs) + 1), 1))
        earlier, own_keys = np.divmod(runs.positions, self._lengths(runs))
        page_rows = self._page_rows(runs, earlier)
        own = _sequences(upload, page_rows, own_keys + runs.counts, runs.counts, causal=True)

        is_large = earlier * runs.counts * self.shape.heads >= self.own_call_rows
        slabs: list[OwnSlab | SharedSlab] = []
        for table_row in np.unique(runs.table_rows[is_large]):
            slabs += self._own_slabs(runs.take(is_large & (runs.table_rows == table_row)), upload)
        earlier = np.where(is_large, 0, earlier)
        numbers = np.maximum(np.cumsum(earlier * runs.counts) - 1, 0) // slab_rows
        for number in np.unique(numbers[earlier > 0]):
            members = np.flatnonzero((numbers == number) & (earlier > 0))
            which = slice(members[0], members[-1] + 1)
            slabs.append(self._shared_slab(runs.take(which), earlier[which], upload))
        return PrefillPlan(pager, own, slabs)

    def _own_slabs(self, runs: Spans, upload: Uploader) -> Iterator[OwnSlab]:
        """One for each run of one sequence."""
        lengths = self._lengths(runs)
        most_keys = int((runs.positions // lengths * lengths).max())
        slots = self.table[int(runs.table_rows[0]), :most_keys]
        copies = self.shape.is_latent and runs.counts.sum() * self.shape.heads >= self.copy_rows
        for index, length in enumerate(lengths.tolist()):
            run = runs.take(slice(index, index + 1))
            first = int(run.tokens[0])
            count = int(run.counts[0])
            earlier = int(run.positions[0]) // length
            layout = np.stack([np.arange(count), np.full(count, count), np.full(count, earlier)], 1)
            halves = self._page_rows(run, np.arange(earlier))[:, : 2 * length // self.segment]
            page_rows, merges = upload(halves, layout)
            keys = Segments(slots, earlier, length) if copies else Sequences(page_rows)
            yield OwnSlab(slice(first, first + count), earlier, keys, merges)

    def _shared_slab(self, runs: Spans, earlier: np.ndarray, upload: Uploader) -> SharedSlab:
        owners, segments = unroll(earlier)
        pieces = runs.take(owners)
        page_rows = self._page_rows(pieces, segments)
        keys = _sequences(upload, page_rows, self._lengths(pieces), pieces.counts, causal=False)
        run_of_token, places = unroll(runs.counts)
        layout = np.stack([offsets(earlier * runs.counts)[:-1], runs.counts, earlier], 1)
        layout = layout[run_of_token]
        layout[:, 0] += places
        tokens, merges = upload(pieces.each().tokens, layout)
        first = int(runs.tokens[0])
        return SharedSlab(slice(first, first + len(merges)), tokens, keys, merges)
