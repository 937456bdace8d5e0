"""Launch shapes of `paged.py`. Only the keys in a block are part of the numerics."""

import functools
from typing import NamedTuple

from ..launch import Chip


class AttentionTile(NamedTuple):
    rows: int  # (token, head) pairs
    keys: int  # part of the numerics: the same for decode and prefill
    warps: int
    stages: int
    # 0 gives each part its own programs, as decode's split parts need.
    programs_per_processor: int = 0
    swapped: bool = False

    def heads(self, group: int) -> int:
        return min(group, self.rows)

    def tokens(self, group: int) -> int:
        return self.rows // self.heads(group)


class AttentionTiles(NamedTuple):
    decode: AttentionTile
    prefill: AttentionTile


@functools.cache
def attention_tiles(group: int, query_dim: int, item_size: int, chip: Chip) -> AttentionTiles:
    """For `group` query heads to each key head."""
    roomy = chip.shared_memory > 200_000 and chip.capability == 90
    if item_size == 4:
        decode = AttentionTile(rows=16, keys=16, warps=4, stages=1)
        prefill = decode._replace(programs_per_processor=2)
    elif roomy and query_dim <= 128:
        decode = AttentionTile(rows=16, keys=64, warps=2, stages=3)
        prefill = AttentionTile(rows=64, keys=64, warps=4, stages=3, programs_per_processor=2)
    elif roomy and query_dim <= 256:
        decode = AttentionTile(rows=16, keys=64, warps=4, stages=2)
        prefill = AttentionTile(rows=128, keys=64, warps=8, stages=3, programs_per_processor=1)
    elif query_dim <= 256:
        decode = AttentionTile(rows=16, keys=64, warps=4, stages=2)
        # On SM100, 64 rows would get another instruction than decode's 16.
        rows = 32 if chip.capability == 100 else 64
        prefill = decode._replace(rows=rows, programs_per_processor=2)
    elif roomy:
        tall = AttentionTile(rows=64, keys=64, warps=8, stages=3)
        decode = tall._replace(rows=16, swapped=True) if group <= 32 else tall
        prefill = tall._replace(programs_per_processor=1)
    else:
        # Unswapped, the queries overflow the registers. On SM100 a swap would mix two families of
        # instructions.
        decode = AttentionTile(rows=16, keys=32, warps=8, stages=2, swapped=chip.capability != 100)
        rows = 32 if chip.capability == 80 else 16
        prefill = decode._replace(rows=rows, programs_per_processor=1)
    return AttentionTiles(decode, prefill)
