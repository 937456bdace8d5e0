"""`triton`: our own kernel, on any GPU."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention import AttentionTile, attend, attention_tiles
from deepseek_det_kernels.attention_plan import ONE_SEGMENT, SEGMENTS, Spans, segment_bounds, split_parts, whole_parts
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.launch import ceil_div, chip_of, power_of_two

from ..models.config import AttentionConfig
from .backend import Attend, Backend, Upload, offsets, pad_rows

Launch = tuple[Tensor, Tensor, Tensor | None, AttentionTile]  # bounds, parts, merges, tile

SHORT_SPAN, SHORT_TOTAL = 16, 128  # a few short spans run as decodes, which spread a long context over the GPU
PARTIAL_BYTES = 2**30  # beyond this much of unmerged segments, each token's program folds its own
MOST_PARTS = 2**15


def _run(table: Tensor, launches: dict[int, list[Launch]], operands: Operands) -> Tensor:
    out = operands.q.new_empty(*operands.q.shape[:2], operands.v.shape[2])
    for launch in launches[operands.window]:
        attend(operands, out, table, *launch)
    return out


class TritonBackend(Backend):
    schedule = SEGMENTS

    def __init__(self, shape: AttentionConfig, table: Tensor, dtype: torch.dtype, deterministic: bool) -> None:
        super().__init__(shape, table, dtype, deterministic)
        self.group, self.chip = shape.heads // shape.kv_heads, chip_of(table.device)
        key_dim = shape.key_dim + shape.value_dim * shape.is_latent
        self.decode_tile, self.prefill_tile = attention_tiles(self.group, key_dim, dtype.itemsize, self.chip)
        # Without the promise, a prefill has no reason to stop and fold.
        self.prefill_schedule = self.schedule if deterministic else ONE_SEGMENT
        self.bounds = {
            schedule: torch.from_numpy(segment_bounds(schedule)).to(table.device, torch.int32)
            for schedule in (self.schedule, ONE_SEGMENT)
        }
        state_rows = shape.kv_heads * ceil_div(self.group, self.decode_tile.rows) * self.decode_tile.rows
        self.most_parts = min(PARTIAL_BYTES // (state_rows * power_of_two(shape.value_dim) * 4), MOST_PARTS)

    def plan(self, spans: Spans, upload: Upload, graphed: bool = False) -> Attend:
        short = spans.counts <= SHORT_SPAN
        if (spans.counts[short] - 1).sum() > SHORT_TOTAL:
            short = spans.counts == 1
        decodes = spans if graphed else spans.take(short).cut(1)
        launches: dict[int, list[Launch]] = {window: [] for window in self.shape.windows or (0,)}
        for window, planned in launches.items():
            if short.any():
                planned.append(self._decode(decodes, window, upload, graphed))
            if not short.all():
                tile, schedule = self.prefill_tile, self.prefill_schedule
                tiles = spans.take(~short).cut(tile.tokens(self.group))
                (parts,) = upload(whole_parts(tiles, segment_bounds(schedule), window, tile.keys))
                planned.append((self.bounds[schedule], parts, None, tile))
        return partial(_run, self.table, launches)

    def _decode(self, spans: Spans, window: int, upload: Upload, graphed: bool) -> Launch:
        bounds, tile = segment_bounds(self.schedule), self.decode_tile
        count = int(np.searchsorted(bounds, spans.positions, side="right").sum())
        if window or not len(spans.counts) < count <= self.most_parts:
            (parts,) = upload(whole_parts(spans, bounds, window, tile.keys))
            return self.bounds[self.schedule], parts, None, tile
        split, merges = split_parts(spans, bounds)
        parts, merged = upload(pad_rows(split, power_of_two(count, 16)) if graphed else split, merges)
        return self.bounds[self.schedule], parts, merged, tile

    def plan_expanded(self, spans: Spans, upload: Upload) -> Attend:
        tile = attention_tiles(1, self.shape.nope_dim + self.shape.key_dim, self.dtype.itemsize, self.chip)[1]
        starts = offsets(spans.positions + spans.counts)
        tiles = spans._replace(table_rows=starts[:-1]).cut(tile.rows)
        # A page table whose row r starts at slot r.
        table = torch.arange(int(starts[-1]), dtype=torch.int32, device=self.table.device)[:, None]
        (parts,) = upload(whole_parts(tiles, segment_bounds(ONE_SEGMENT)))
        return partial(_run, table, {0: [(self.bounds[ONE_SEGMENT], parts, None, tile)]})
