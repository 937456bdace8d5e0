"""Plans for our own MLA prefill, which has FA3's bits."""

from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from deepseek_det_kernels.attention.gather import gather_latents
from deepseek_det_kernels.attention.plan import (
    BLOCK_KEYS,
    FA3_LATENT_SEGMENT,
    PREFILL_ROWS,
    Spans,
    offsets,
    unroll,
)
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.transfer import Uploader

from .backend import AttentionPlan, attend_into, output_of

# Other work, in turns: the time that a processor takes for a tile and a block of keys.
TILE_TURNS = 2  # to start and end a tile
COPY_TURNS = 4  # to copy a block


class LatentPrefillPlan(NamedTuple):
    table: Tensor
    blocks: Tensor
    tiles: Tensor
    most_kept: int

    def attend(self, operands: Operands) -> Tensor:
        from deepseek_det_kernels.hopper.prefill import prefill

        keys = gather_latents(operands.v, cast(Tensor, operands.k_rot), self.table, self.blocks)
        return prefill(operands, keys, self.tiles, self.most_kept, output_of(operands))


class MixedPlan(NamedTuple):
    """A step's decodes, then its prompts."""

    decodes: AttentionPlan
    prompts: LatentPrefillPlan
    first_prompt_token: int

    def attend(self, operands: Operands) -> Tensor:
        out = output_of(operands)
        q_rot = cast(Tensor, operands.q_rot)
        edge = self.first_prompt_token
        for plan, rows in ((self.decodes, slice(edge)), (self.prompts, slice(edge, None))):
            attend_into(
                plan, operands._replace(q=operands.q[rows], q_rot=q_rot[rows], out=out[rows])
            )
        return out


def suits_own_prefill(heads: int) -> bool:
    """A tile is whole tokens, or part of one."""
    return PREFILL_ROWS % heads == 0 or heads % PREFILL_ROWS == 0


def _tiles(spans: Spans, first_keys: np.ndarray, heads: int) -> np.ndarray:
    """Rows of (first row, rows, first key in the copy, keys that the first token sees)."""
    # Cut at positions, so that a tile's tokens end in the same block.
    runs = spans._replace(table_rows=first_keys)
    runs = runs.cut(max(PREFILL_ROWS // heads, 1), at_positions=True)
    rows = np.minimum(runs.counts * heads, PREFILL_ROWS)
    tiles = np.stack([runs.tokens * heads, rows, runs.table_rows, runs.positions + 1], 1)
    tiles = tiles[np.argsort(-runs.positions, kind="stable")]
    if heads > PREFILL_ROWS:
        owners, parts = unroll(np.full(len(tiles), heads // PREFILL_ROWS))
        tiles = tiles[owners]
        tiles[:, 0] += parts * PREFILL_ROWS
    return tiles


def _dealt(tiles: np.ndarray, processors: int) -> np.ndarray:
    """Deal out tiles that come longest first. Reversing every other round evens out the work."""
    rounds = tiles[: len(tiles) // processors * processors].reshape(-1, processors, 4)
    rounds[1::2] = rounds[1::2, ::-1]
    return tiles


class PrefillLayout(NamedTuple):
    blocks: np.ndarray
    tiles: np.ndarray
    most_kept: int
    processors: int

    @property
    def efficiency(self) -> float:
        """The share of the GPU's time that goes to real rows."""
        turns = -(-self.tiles[:, 3] // BLOCK_KEYS) + TILE_TURNS
        loads = np.bincount(np.arange(len(turns)) % self.processors, turns)
        spent = loads.max() * self.processors + COPY_TURNS * len(self.blocks)
        return float(turns @ self.tiles[:, 1] / PREFILL_ROWS / spent)

    @property
    def rows_held(self) -> int:
        """Copied keys, and results that wait to be folded."""
        return len(self.blocks) * BLOCK_KEYS + self.processors * self.most_kept * PREFILL_ROWS

    def uploaded(self, table: Tensor, upload: Uploader) -> LatentPrefillPlan:
        blocks, tiles = upload(self.blocks, self.tiles)
        return LatentPrefillPlan(table, blocks, tiles, self.most_kept)


def lay_out(spans: Spans, heads: int, processors: int) -> PrefillLayout:
    block_counts = -(-spans.stops // BLOCK_KEYS)
    owners, places = unroll(block_counts)
    starts = places * BLOCK_KEYS
    blocks = np.stack([spans.table_rows[owners], starts, spans.stops[owners] - starts], 1)
    tiles = _tiles(spans, offsets(block_counts)[:-1] * BLOCK_KEYS, heads)
    most_kept = (int(spans.stops.max()) - 1) // FA3_LATENT_SEGMENT
    return PrefillLayout(blocks, _dealt(tiles, processors), most_kept, processors)
