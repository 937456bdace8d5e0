"""`triton`: our own kernel, on any GPU."""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.paged import attend
from deepseek_det_kernels.attention.plan import (
    ONE_SEGMENT,
    SEGMENTS,
    Spans,
    offsets,
    segment_bounds,
    split_parts,
    whole_parts,
)
from deepseek_det_kernels.attention.tiles import AttentionTile, attention_tiles
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.launch import ceil_div, chip_of, power_of_two
from deepseek_det_kernels.transfer import Uploader

from ..config.model_config import AttentionConfig, LatentAttentionConfig
from .backend import (
    MOST_GRAPH_KEYS,
    AttentionPlan,
    Backend,
    GraphShape,
    capacities,
    output_of,
    pad_rows,
)

# A few short spans run as decodes, which split a long context over the GPU.
SHORT_SPAN = 16
SHORT_TOTAL = 128
PARTIAL_BYTES = 2**30  # beyond this much of unmerged segments, each token's program folds its own
MOST_PARTS = 2**15
FEWEST_GRAPH_PARTS = 16
MOST_DECODES = 2048  # more, as of a sparse prefill, share programs and so their scratch memory


class _Launch(NamedTuple):
    bounds: Tensor
    parts: Tensor
    merges: Tensor | None
    tile: AttentionTile


class _Plan(NamedTuple):
    table: Tensor
    launches: dict[int, list[_Launch]]  # by window

    def attend(self, operands: Operands) -> Tensor:
        out = output_of(operands)
        for launch in self.launches[operands.window]:
            attend(operands, out, self.table, *launch)
        return out


class TritonBackend(Backend):
    schedule = SEGMENTS

    def __init__(
        self, shape: AttentionConfig, table: Tensor, dtype: torch.dtype, deterministic: bool
    ) -> None:
        super().__init__(shape, table, dtype, deterministic)
        self.group = shape.heads // shape.kv_heads
        self.chip = chip_of(table.device)
        tiles = attention_tiles(self.group, shape.query_dim, dtype.itemsize, self.chip)
        self.decode_tile = tiles.decode
        self.prefill_tile = tiles.prefill
        # Without the promise, a prefill has no reason to stop and fold.
        self.prefill_schedule = self.schedule if deterministic else ONE_SEGMENT
        self.bounds = {
            schedule: torch.from_numpy(segment_bounds(schedule)).to(table.device, torch.int32)
            for schedule in (self.schedule, ONE_SEGMENT)
        }
        state_rows = shape.kv_heads * ceil_div(self.group, tiles.decode.rows) * tiles.decode.rows
        part_bytes = state_rows * power_of_two(shape.output_dim) * 4
        self.most_parts = min(PARTIAL_BYTES // part_bytes, MOST_PARTS)

    def _split_parts(self, decodes: Spans) -> int:
        """How many segments the decodes have between them, or 0 if they are not to be split."""
        bounds = segment_bounds(self.schedule)
        count = int(np.searchsorted(bounds, decodes.positions, side="right").sum())
        return count if len(decodes.counts) < count <= self.most_parts else 0

    def graph_shapes(self, tokens: int) -> list[GraphShape]:
        segments = int(np.searchsorted(segment_bounds(self.schedule), self.longest))
        most = min(tokens * segments, tokens + MOST_GRAPH_KEYS // SEGMENTS[0][1], self.most_parts)
        least = power_of_two(tokens + 1, FEWEST_GRAPH_PARTS)
        split = capacities(least, most) if most > tokens else []
        return [GraphShape("paged", capacity) for capacity in (0, *split)]

    def graph_shape(self, decodes: Spans) -> GraphShape:
        parts = self._split_parts(decodes)
        return GraphShape("paged", parts and power_of_two(parts, FEWEST_GRAPH_PARTS))

    def plan(
        self, spans: Spans, upload: Uploader, graph: GraphShape | None = None
    ) -> AttentionPlan:
        short = spans.counts <= SHORT_SPAN
        if (spans.counts[short] - 1).sum() > SHORT_TOTAL:
            short = spans.counts == 1
        decodes = spans if graph else spans.take(short).each()
        launches: dict[int, list[_Launch]] = {window: [] for window in self.shape.windows or (0,)}
        for window, planned in launches.items():
            if short.any():
                planned.append(self._decode(decodes, window, upload, graph))
            if not short.all():
                planned.append(self._prefill(spans.take(~short), window, upload))
        return _Plan(self.table, launches)

    def _prefill(self, spans: Spans, window: int, upload: Uploader) -> _Launch:
        tile = self.prefill_tile
        runs = spans.cut(tile.tokens(self.group))
        bounds = segment_bounds(self.prefill_schedule)
        (parts,) = upload(whole_parts(runs, bounds, window, tile.keys))
        return _Launch(self.bounds[self.prefill_schedule], parts, None, tile)

    def _decode(
        self, spans: Spans, window: int, upload: Uploader, graph: GraphShape | None
    ) -> _Launch:
        bounds = segment_bounds(self.schedule)
        tile = self.decode_tile
        if len(spans.counts) > MOST_DECODES and not graph:
            return self._prefill(spans, window, upload)
        capacity = graph.capacity if graph else self._split_parts(spans)
        if window or not capacity:
            (parts,) = upload(whole_parts(spans, bounds, window, tile.keys))
            return _Launch(self.bounds[self.schedule], parts, None, tile)
        split, merges = split_parts(spans, bounds)
        split = pad_rows(split, capacity)
        parts, merged = upload(split, merges)
        return _Launch(self.bounds[self.schedule], parts, merged, tile)

    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        shape = cast(LatentAttentionConfig, self.shape)
        tile = attention_tiles(1, shape.qk_head_dim, self.dtype.itemsize, self.chip).prefill
        starts = offsets(spans.stops)
        runs = spans._replace(table_rows=starts[:-1]).cut(tile.rows)
        # A page table whose row r starts at slot r.
        table = torch.arange(int(starts[-1]), dtype=torch.int32, device=self.table.device)[:, None]
        (parts,) = upload(whole_parts(runs, segment_bounds(ONE_SEGMENT)))
        return _Plan(table, {0: [_Launch(self.bounds[ONE_SEGMENT], parts, None, tile)]})
