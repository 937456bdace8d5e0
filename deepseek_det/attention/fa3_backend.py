"""`fa3`: FlashAttention 3, on Hopper.

FA3 keeps its bits only when it does not split a sequence's keys, which leaves most of the GPU idle
behind a long context. Deterministic mode therefore does the splitting: each segment of keys, with
the queries that see it, goes to FA3 as a sequence of its own, and the results are merged left to
right. MLA mostly goes to kernels of our own, which have FA3's bits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import (
    BLOCK_KEYS,
    FA3_GROUPED_SEGMENT,
    FA3_LATENT_SEGMENT,
    TILE_HEADS,
    Spans,
    offsets,
    unroll,
)
from deepseek_det_kernels.launch import ceil_div, chip_of, has_hopper_kernels, power_of_two
from deepseek_det_kernels.transfer import Uploader

from ..config.model_config import AttentionConfig
from .backend import TABLE_ALIGNMENT, AttentionPlan, Backend, pad_rows
from .fa3_calls import Pager, Ragged, Segments, Sequences, own_kernels_have_fa3s_bits
from .fa3_plans import (
    DecodePlan,
    ExpandedPlan,
    OwnSlab,
    PrefillPlan,
    SharedSlab,
    SpreadPlan,
    WalkPlan,
    WholePlan,
)
from .fa3_sweep import SplitPlan, can_sweep, lay_out

SLAB_BYTES = 2**30  # of repeated queries and unmerged results at a time, or at most twice that


def _sequences(
    upload: Uploader, rows: np.ndarray, keys: np.ndarray, queries: np.ndarray, causal: bool
) -> Sequences:
    page_rows, key_counts, query_offsets = upload(rows, keys, offsets(queries))
    return Sequences(page_rows, key_counts, query_offsets, int(queries.max()), causal)


def _merge_layout(earlier: np.ndarray) -> np.ndarray:
    """For results that hold each token's last segment, then each token's earlier ones."""
    return np.stack([len(earlier) + offsets(earlier)[:-1], np.ones_like(earlier), earlier], 1)


def _decode_segments(spans: Spans, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of (token, table row, first key, keys), and the layout in which to merge them."""
    earlier, last_key = np.divmod(spans.positions, length)
    last = np.stack([spans.tokens, spans.table_rows, earlier * length, last_key + 1], 1)
    owners, numbers = unroll(earlier)
    full = last[owners]
    full[:, 2] = numbers * length
    full[:, 3] = length
    return np.concatenate([last, full]), _merge_layout(earlier)


class _SpreadLayout(NamedTuple):
    """It holds until a token starts another block of keys, but for each last block's length."""

    key: object
    blocks: np.ndarray
    segments: np.ndarray
    merges: np.ndarray
    last_blocks: np.ndarray  # by token


class Fa3Backend(Backend):
    # (query, head, segment) triples from which a run fills the GPU, and gets a call of its own.
    own_call_rows = 16384
    # (query, head) pairs of one sequence from which it pays to copy its earlier latents together.
    copy_rows = 32768
    # (block of keys, tile of heads) pairs up to which a decode is spread.
    spread_blocks = 640
    spread_tiles = 32  # and the most tiles of heads, over all its tokens
    prompt_tokens = 16  # from which a run is no decode with its drafts
    sweep_efficiency = 0.6  # from which our prefill is quicker than FA3's
    _spread: _SpreadLayout | None = None  # the last step's

    def __init__(
        self, shape: AttentionConfig, table: Tensor, dtype: torch.dtype, deterministic: bool
    ) -> None:
        super().__init__(shape, table, dtype, deterministic)
        self.segment = FA3_LATENT_SEGMENT if shape.is_latent else FA3_GROUPED_SEGMENT
        self._tiles = ceil_div(shape.heads, TILE_HEADS)
        suits = shape.is_latent and has_hopper_kernels(table.device)
        self.has_own_kernels = suits and own_kernels_have_fa3s_bits(dtype, table.device)

    def plan(self, spans: Spans, upload: Uploader, graphed: bool = False) -> AttentionPlan:
        is_decode = spans.counts.max() == 1
        if is_decode and self._spreads(spans):
            return self._plan_spread(spans, upload, graphed)
        if not is_decode and (swept := self._plan_sweep(spans, upload)):
            return swept
        longest = int(spans.stops.max())
        is_cut = longest > self.segment
        if self.deterministic and is_cut:
            if graphed or (is_decode and self.fits_graph(spans)):
                return self._plan_decode(spans, upload, graphed)
            return self._plan_prefill(spans, upload)
        if is_decode and not is_cut and self._walks(len(spans.counts)):
            whole = [spans.tokens, spans.table_rows, np.zeros_like(spans.counts), spans.stops]
            (segments,) = upload(np.stack(whole, 1))
            return WalkPlan(self.table, segments, merges=None)
        width = self.segment if self.deterministic else power_of_two(longest, TABLE_ALIGNMENT)
        pager = Pager(self.table[:, :width], splits=1 if self.deterministic else 0)
        sequences = _sequences(upload, spans.table_rows, spans.stops, spans.counts, causal=True)
        return WholePlan(pager, sequences)

    def _spreads(self, decodes: Spans) -> bool:
        if not self.has_own_kernels or len(decodes.counts) * self._tiles > self.spread_tiles:
            return False
        blocks = int((decodes.positions // BLOCK_KEYS + 1).sum())
        return blocks * self._tiles <= self.spread_blocks

    def _walks(self, segments: int) -> bool:
        """FA3 reads the keys once for four tiles of heads, which pays when the GPU is full."""
        has_room = segments * self._tiles <= chip_of(self.table.device).processors
        return self.has_own_kernels and (self._tiles == 1 or has_room)

    def _plan_sweep(self, spans: Spans, upload: Uploader) -> AttentionPlan | None:
        """None where FA3 is quicker: it can give one tile's segments to several processors."""
        is_prompt = spans.counts >= self.prompt_tokens
        if not (self.has_own_kernels and can_sweep(self.shape.heads) and is_prompt.any()):
            return None
        first = int(is_prompt.argmax())
        edge = int(spans.tokens[first])
        prompts = spans._replace(tokens=spans.tokens - edge).take(slice(first, None))
        layout = lay_out(prompts, self.shape.heads, chip_of(self.table.device).processors)
        held = layout.rows_held * self.shape.query_dim * self.dtype.itemsize
        if layout.efficiency < self.sweep_efficiency or held > SLAB_BYTES:
            return None
        swept = layout.uploaded(self.table, upload)
        if first == 0:
            return swept
        return SplitPlan(self.plan(spans.take(slice(first)), upload), swept, edge)

    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        query_offsets, key_offsets = upload(offsets(spans.counts), offsets(spans.stops))
        queries = Ragged(query_offsets, int(spans.counts.max()))
        return ExpandedPlan(queries, Ragged(key_offsets, int(spans.stops.max())))

    def fits_graph(self, spans: Spans) -> bool:
        """Decodes go in one call. Behind a long shared prefix, they may outgrow a slab."""
        segments = spans.counts * (spans.stops // self.segment)
        return not self.deterministic or segments.sum() <= self._slab_rows

    @property
    def _slab_rows(self) -> int:
        shape = self.shape
        row_bytes = shape.heads * (shape.query_dim + shape.output_dim) * self.dtype.itemsize
        return SLAB_BYTES // row_bytes

    def _pager(self) -> Pager:
        return Pager(self.table.view(-1, self.segment), splits=1)

    def _page_rows(self, table_rows: np.ndarray, segments: np.ndarray) -> np.ndarray:
        return table_rows * (self.table.shape[1] // self.segment) + segments

    def _plan_spread(self, spans: Spans, upload: Uploader, graphed: bool) -> SpreadPlan:
        whole_blocks, last_key = np.divmod(spans.positions, BLOCK_KEYS)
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
        segments, merges = _decode_segments(spans, self.segment)
        block_counts = -(-segments[:, 3] // BLOCK_KEYS)
        owners, places = unroll(block_counts)
        blocks = segments[owners]
        blocks[:, 2] += places * BLOCK_KEYS
        blocks[:, 3] = np.minimum(blocks[:, 3] - places * BLOCK_KEYS, BLOCK_KEYS)
        segments[:, 0] = offsets(block_counts)[:-1]  # its first block, in place of its token
        if graphed:  # the count of blocks decides both sizes, so that there are few graphs
            segment_blocks = ceil_div(self.segment, BLOCK_KEYS)
            if len(segments) > count:
                blocks = pad_rows(blocks, power_of_two(len(blocks), 2 * segment_blocks))
                segments = pad_rows(segments, count + len(blocks) // segment_blocks)
            else:
                blocks = pad_rows(blocks, count * segment_blocks)
        last_blocks = block_counts[:count].cumsum() - 1
        return _SpreadLayout(key, blocks, segments, merges, last_blocks)

    def _plan_decode(self, spans: Spans, upload: Uploader, graphed: bool) -> AttentionPlan:
        count = len(spans.tokens)
        segments, merges = _decode_segments(spans, self.segment)
        if graphed:
            earlier = power_of_two(len(segments) - count, max(power_of_two(count) // 4, 8))
            segments = pad_rows(segments, count + earlier)
        if self._walks(len(segments)):
            return WalkPlan(self.table, *upload(segments, merges))
        tokens, table_rows, first_keys, keys = segments.T
        page_rows = self._page_rows(table_rows, first_keys // self.segment)
        keys = np.maximum(keys, 1)  # padding attends to the one key of the padding row
        sequences = _sequences(upload, page_rows, keys, np.ones_like(keys), causal=False)
        return DecodePlan(self._pager(), sequences, *upload(tokens, merges))

    def _plan_prefill(self, spans: Spans, upload: Uploader) -> PrefillPlan:
        slab_rows = self._slab_rows
        runs = spans.cut(self.segment, at_positions=True)
        runs = runs.cut(np.maximum(slab_rows // (runs.positions // self.segment + 1), 1))
        earlier, own_keys = np.divmod(runs.positions, self.segment)
        page_rows = self._page_rows(runs.table_rows, earlier)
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
        return PrefillPlan(self._pager(), own, slabs)

    def _own_slabs(self, runs: Spans, upload: Uploader) -> Iterator[OwnSlab]:
        """One for each run of one sequence."""
        table_row = runs.table_rows[0]
        all_earlier = runs.positions // self.segment
        slots = self.table[int(table_row), : int(all_earlier.max()) * self.segment]
        copies = self.shape.is_latent and runs.counts.sum() * self.shape.heads >= self.copy_rows
        for first, count, earlier in np.stack([runs.tokens, runs.counts, all_earlier], 1).tolist():
            layout = np.stack([np.arange(count), np.full(count, count), np.full(count, earlier)], 1)
            page_rows, merges = upload(self._page_rows(table_row, np.arange(earlier)), layout)
            keys = Segments(slots, earlier, self.segment) if copies else Sequences(page_rows)
            yield OwnSlab(slice(first, first + count), earlier, keys, merges)

    def _shared_slab(self, runs: Spans, earlier: np.ndarray, upload: Uploader) -> SharedSlab:
        owners, segments = unroll(earlier)
        pieces = runs.take(owners)
        page_rows = self._page_rows(pieces.table_rows, segments)
        lengths = np.full(len(owners), self.segment)
        keys = _sequences(upload, page_rows, lengths, pieces.counts, causal=False)
        run_of_token, places = unroll(runs.counts)
        layout = np.stack([offsets(earlier * runs.counts)[:-1], runs.counts, earlier], 1)
        layout = layout[run_of_token]
        layout[:, 0] += places
        tokens, merges = upload(pieces.each().tokens, layout)
        first = int(runs.tokens[0])
        return SharedSlab(slice(first, first + len(merges)), tokens, keys, merges)
