"""`fa3`: FlashAttention 3, on Hopper.

FA3 keeps its bits only when it does not split a sequence's keys, which leaves most of the GPU idle
behind a long context. Deterministic mode therefore does the splitting: each segment of keys, with
the queries that see it, goes to FA3 as a sequence of its own, and the results are merged left to
right. MLA mostly goes to kernels of our own, which have FA3's bits.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import (
    BLOCK_KEYS,
    FA3_GROUPED_SEGMENT,
    FA3_LATENT_SEGMENT,
    PREFILL_ROWS,
    TILE_HEADS,
    Spans,
    offsets,
    unroll,
)
from deepseek_det_kernels.launch import ceil_div, chip_of, has_hopper_kernels, power_of_two
from deepseek_det_kernels.transfer import Uploader

from ..config.model_config import AttentionConfig
from .backend import (
    MOST_GRAPH_KEYS,
    TABLE_ALIGNMENT,
    AttentionPlan,
    Backend,
    GraphShape,
    capacities,
    pad_rows,
)
from .fa3_calls import Pager, Ragged, Segments, Sequences, own_kernels_have_fa3s_bits
from .fa3_plans import (
    DecodePlan,
    ExpandedPlan,
    LatentDecodePlan,
    OwnSlab,
    PrefillPlan,
    SharedSlab,
    SplitKvPlan,
    WholePlan,
)
from .fa3_prefill import MixedPlan, lay_out, suits_own_prefill
from .shared_segments import SharedSegments

SLAB_BYTES = 2**30  # of repeated queries and unmerged results at a time, or at most twice that
# The ways to decode, and what a graph's capacity counts in each.
SPLIT_KV = "split-KV"  # blocks of keys; 0 if each token has one segment
WHOLE = "whole"  # the keys of a sequence
SEGMENTS = "segments"  # the segments before the tokens' last ones
SHARED = "shared"  # likewise, where several tokens attend to the same ones
FEWEST_BLOCKS = 64
FEWEST_SHARED = MOST_GRAPH_KEYS // FA3_LATENT_SEGMENT  # so that a batch size has one such graph
FA3_ROUND = 1.55  # FA3's time for a segment, over that of our decode kernel


def _fewest_segments(tokens: int) -> int:
    return max(power_of_two(tokens) // 4, 8)


def _sequences(
    upload: Uploader, rows: np.ndarray, keys: np.ndarray, queries: np.ndarray, causal: bool
) -> Sequences:
    page_rows, key_counts, query_offsets = upload(rows, keys, offsets(queries))
    return Sequences(page_rows, key_counts, query_offsets, int(queries.max()), causal)


def _merge_layout(earlier: np.ndarray) -> np.ndarray:
    """Lay out the merge of results that hold each token's last segment, then its earlier ones."""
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


class _SplitKvLayout(NamedTuple):
    """The blocks of keys that a small decode reads. Reused until a request starts a new block."""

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
    # (block of keys, tile of heads) pairs up to which a decode takes the split-KV kernel.
    split_kv_blocks = 640
    split_kv_tiles = 32  # and the most tiles of heads, over all its tokens
    prompt_tokens = 16  # from which a run is no decode with its drafts
    own_prefill_efficiency = 0.6  # from which our prefill is quicker than FA3's
    _last_split_kv: _SplitKvLayout | None = None  # the last step's

    def __init__(
        self, shape: AttentionConfig, table: Tensor, dtype: torch.dtype, deterministic: bool
    ) -> None:
        super().__init__(shape, table, dtype, deterministic)
        self.segment = FA3_LATENT_SEGMENT if shape.is_latent else FA3_GROUPED_SEGMENT
        self._tiles = ceil_div(shape.heads, TILE_HEADS)
        suits = shape.is_latent and has_hopper_kernels(table.device)
        self.has_own_kernels = suits and own_kernels_have_fa3s_bits(dtype, table.device)
        can_share = deterministic and shape.is_latent and not shape.indexer
        self._most_readers = PREFILL_ROWS // shape.heads if can_share else 0  # that fill a tile

    @cached_property
    def _shared(self) -> SharedSegments:
        return SharedSegments(len(self.table), self.table.shape[1], self.segment)

    def enter_prefix(self, table_row: int, slots: np.ndarray) -> None:
        self._shared.enter_prefix(table_row, slots)

    def plan(
        self, spans: Spans, upload: Uploader, graph: GraphShape | None = None
    ) -> AttentionPlan:
        is_decode = spans.counts.max() == 1
        shape = graph or (self.graph_shape(spans) if is_decode else None)
        if shape and shape.kernel == SPLIT_KV:
            return self._plan_split_kv(spans, upload, graph)
        if shape and shape.kernel == SEGMENTS:
            return self._plan_decode(spans, upload, graph)
        if shape and shape.kernel == SHARED:
            return self._plan_shared(spans, upload, graph)
        if not is_decode and (prefilled := self._plan_own_prefill(spans, upload)):
            return prefilled
        if not shape and self.deterministic and spans.stops.max() > self.segment:
            return self._plan_prefill(spans, upload)
        width = shape.capacity if shape else self._table_width(int(spans.stops.max()))
        if is_decode and width == self.segment and self._suits_own_decode(len(spans.counts)):
            whole = [spans.tokens, spans.table_rows, np.zeros_like(spans.counts), spans.stops]
            (segments,) = upload(np.stack(whole, 1))
            return LatentDecodePlan(self.table, segments, merges=None)
        pager = Pager(self.table[:, :width], splits=1 if self.deterministic else 0)
        sequences = _sequences(upload, spans.table_rows, spans.stops, spans.counts, causal=True)
        return WholePlan(pager, sequences)

    def _table_width(self, longest: int) -> int:
        return self.segment if self.deterministic else power_of_two(longest, TABLE_ALIGNMENT)

    def _most_split_blocks(self, tokens: int) -> int:
        """The blocks of keys up to which so many decodes take the split-KV kernel."""
        suits = self.has_own_kernels and tokens * self._tiles <= self.split_kv_tiles
        return self.split_kv_blocks // self._tiles if suits else 0

    def graph_shape(self, decodes: Spans) -> GraphShape | None:
        """Return None if the decodes have too many segments for one call: they run as a prefill."""
        tokens = len(decodes.tokens)
        blocks = int((decodes.positions // BLOCK_KEYS).sum()) + tokens
        earlier = int((decodes.positions // self.segment).sum())
        if blocks <= self._most_split_blocks(tokens):
            return GraphShape(SPLIT_KV, earlier and power_of_two(blocks, FEWEST_BLOCKS))
        if not (self.deterministic and earlier):
            return GraphShape(WHOLE, self._table_width(int(decodes.stops.max())))
        if earlier > self._slab_rows:
            return None
        if self._may_share(tokens, earlier) and self._sharing_pays(decodes):
            return GraphShape(SHARED, power_of_two(earlier, FEWEST_SHARED))
        return GraphShape(SEGMENTS, power_of_two(earlier, _fewest_segments(tokens)))

    def _may_share(self, tokens: int, earlier: int) -> bool:
        """Sharing gains nothing while every segment has a processor of its own."""
        is_full = tokens + earlier > chip_of(self.table.device).processors
        return self._most_readers > 1 and tokens > 1 and earlier > 0 and is_full

    def _sharing_pays(self, decodes: Spans) -> bool:
        """Count the rounds in which each processor walks one segment. Short ones fill the gaps."""
        earlier, last_key = np.divmod(decodes.positions, self.segment)
        owners, numbers = unroll(earlier)
        reads = self._shared.reads(decodes.table_rows[owners], numbers, self._most_readers)
        long_lasts = int(np.count_nonzero(2 * last_key >= self.segment))
        processors = chip_of(self.table.device).processors
        apart = ceil_div(long_lasts + len(owners), processors)
        together = ceil_div(long_lasts + len(reads.readers), processors)
        return together * (FA3_ROUND if self._suits_own_decode(len(owners)) else 1) < apart

    def graph_shapes(self, tokens: int) -> list[GraphShape]:
        """Every shape that `graph_shape` can give, up to MOST_GRAPH_KEYS."""
        split_blocks = self._most_split_blocks(tokens)
        most_blocks = tokens * ceil_div(self.longest, BLOCK_KEYS)
        segment_blocks = self.segment // BLOCK_KEYS
        earlier = tokens * ((self.longest - 1) // self.segment)
        earlier = min(earlier, MOST_GRAPH_KEYS // self.segment, self._slab_rows)
        shapes = []
        if split_blocks:
            cut = capacities(FEWEST_BLOCKS, min(split_blocks, most_blocks)) if earlier else []
            shapes += [GraphShape(SPLIT_KV, blocks) for blocks in (0, *cut)]
        if not self.deterministic:
            widths = capacities(TABLE_ALIGNMENT, min(self.longest, MOST_GRAPH_KEYS))
            return shapes + [GraphShape(WHOLE, width) for width in widths]
        for count in (0, *capacities(_fewest_segments(tokens), earlier)):
            if (tokens + count) * segment_blocks > split_blocks:  # or split-KV takes them all
                whole = GraphShape(WHOLE, self.segment)
                shapes.append(GraphShape(SEGMENTS, count) if count else whole)
        if self._may_share(tokens, earlier):
            shapes.append(GraphShape(SHARED, FEWEST_SHARED))
        return shapes

    def _suits_own_decode(self, segments: int) -> bool:
        """FA3 reads the keys once for four tiles of heads, which pays when the GPU is full."""
        has_room = segments * self._tiles <= chip_of(self.table.device).processors
        return self.has_own_kernels and (self._tiles == 1 or has_room)

    def _plan_own_prefill(self, spans: Spans, upload: Uploader) -> AttentionPlan | None:
        """Plan our prefill kernel, or return None where FA3 is quicker, as it can split a tile."""
        is_prompt = spans.counts >= self.prompt_tokens
        if not (self.has_own_kernels and suits_own_prefill(self.shape.heads) and is_prompt.any()):
            return None
        first = int(is_prompt.argmax())
        edge = int(spans.tokens[first])
        prompts = spans._replace(tokens=spans.tokens - edge).take(slice(first, None))
        layout = lay_out(prompts, self.shape.heads, chip_of(self.table.device).processors)
        held = layout.rows_held * self.shape.query_dim * self.dtype.itemsize
        if layout.efficiency < self.own_prefill_efficiency or held > SLAB_BYTES:
            return None
        prefilled = layout.uploaded(self.table, upload)
        if first == 0:
            return prefilled
        return MixedPlan(self.plan(spans.take(slice(first)), upload), prefilled, edge)

    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        query_offsets, key_offsets = upload(offsets(spans.counts), offsets(spans.stops))
        queries = Ragged(query_offsets, int(spans.counts.max()))
        return ExpandedPlan(queries, Ragged(key_offsets, int(spans.stops.max())))

    @property
    def _slab_rows(self) -> int:
        shape = self.shape
        row_bytes = shape.heads * (shape.query_dim + shape.output_dim) * self.dtype.itemsize
        return SLAB_BYTES // row_bytes

    def _pager(self) -> Pager:
        return Pager(self.table.view(-1, self.segment), splits=1)

    def _page_rows(self, table_rows: np.ndarray, segments: np.ndarray) -> np.ndarray:
        return table_rows * (self.table.shape[1] // self.segment) + segments

    def _plan_split_kv(
        self, spans: Spans, upload: Uploader, graph: GraphShape | None
    ) -> SplitKvPlan:
        whole_blocks, last_key = np.divmod(spans.positions, BLOCK_KEYS)
        key = graph, spans.table_rows.tolist(), whole_blocks.tolist()
        if self._last_split_kv is None or self._last_split_kv.key != key:
            self._last_split_kv = self._split_kv_layout(key, spans, graph)
        _, blocks, segments, merges, last_blocks = self._last_split_kv
        growth = last_key + 1 - blocks[last_blocks, 3]
        blocks[last_blocks, 3] += growth
        segments[: len(growth), 3] += growth
        return SplitKvPlan(self.table, *upload(blocks, segments, merges))

    def _split_kv_layout(
        self, key: object, spans: Spans, graph: GraphShape | None
    ) -> _SplitKvLayout:
        count = len(spans.tokens)
        segments, merges = _decode_segments(spans, self.segment)
        block_counts = -(-segments[:, 3] // BLOCK_KEYS)
        owners, places = unroll(block_counts)
        blocks = segments[owners]
        blocks[:, 2] += places * BLOCK_KEYS
        blocks[:, 3] = np.minimum(blocks[:, 3] - places * BLOCK_KEYS, BLOCK_KEYS)
        segments[:, 0] = offsets(block_counts)[:-1]  # its first block, in place of its token
        segment_blocks = self.segment // BLOCK_KEYS
        if graph and graph.capacity:
            blocks = pad_rows(blocks, graph.capacity)
            segments = pad_rows(segments, count + graph.capacity // segment_blocks)
        elif graph:  # each token has one segment, so nothing is merged
            blocks = pad_rows(blocks, count * segment_blocks)
        last_blocks = block_counts[:count].cumsum() - 1
        return _SplitKvLayout(key, blocks, segments, merges, last_blocks)

    def _plan_decode(
        self, spans: Spans, upload: Uploader, graph: GraphShape | None
    ) -> AttentionPlan:
        count = len(spans.tokens)
        segments, merges = _decode_segments(spans, self.segment)
        if graph:
            segments = pad_rows(segments, count + graph.capacity)
        if self._suits_own_decode(len(segments)):
            return LatentDecodePlan(self.table, *upload(segments, merges))
        tokens, table_rows, first_keys, keys = segments.T
        page_rows = self._page_rows(table_rows, first_keys // self.segment)
        keys = np.maximum(keys, 1)  # padding attends to the one key of the padding row
        sequences = _sequences(upload, page_rows, keys, np.ones_like(keys), causal=False)
        return DecodePlan(self._pager(), sequences, *upload(tokens, merges))

    def _plan_shared(self, spans: Spans, upload: Uploader, graph: GraphShape | None) -> DecodePlan:
        """Give FA3 a segment as one sequence, with the queries of several tokens."""
        count = len(spans.tokens)
        segments, merges = _decode_segments(spans, self.segment)
        earlier = segments[count:]
        reads = self._shared.reads(earlier[:, 1], earlier[:, 2] // self.segment, self._most_readers)
        order = np.concatenate([np.arange(count), count + reads.order])
        readers = np.concatenate([np.ones(count, int), reads.readers])
        parts = [segments[order, 0], np.argsort(order), readers]
        parts.append(segments[order[offsets(readers)[:-1]]])
        if graph:  # a spare sequence has no query, and a spare query no sequence
            parts = [pad_rows(part, count + graph.capacity) for part in parts]
        tokens, moved, readers, read = parts
        page_rows = self._page_rows(read[:, 1], read[:, 2] // self.segment)
        sequences = _sequences(upload, page_rows, read[:, 3], readers, causal=False)
        sequences = sequences._replace(most_queries=self._most_readers)
        return DecodePlan(self._pager(), sequences, *upload(tokens, merges, moved))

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
        """Make a slab for each run of one sequence's tokens."""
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
