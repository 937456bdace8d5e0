"""Launch shapes of `paged.py`. Only the keys in a block are part of the numerics."""

import functools
from typing import NamedTuple

from ..chips import Chip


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
    """Choose the tiles for a model with `group` query heads to each key head."""
    roomy = chip.is_hopper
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
        rows = 32 if chip.has_two_roundings else 64
        prefill = decode._replace(rows=rows, programs_per_processor=2)
    elif roomy:
        tall = AttentionTile(rows=64, keys=64, warps=8, stages=3)
        decode = tall._replace(rows=16, swapped=True) if group <= 32 else tall
        prefill = tall._replace(programs_per_processor=1)
    else:
        # Unswapped, the queries overflow the registers, but a swap makes one product tall.
        swapped = not chip.has_two_roundings
        decode = AttentionTile(rows=16, keys=32, warps=8, stages=2, swapped=swapped)
        rows = 32 if swapped and chip.shared_memory > 160_000 else 16
        prefill = decode._replace(rows=rows, programs_per_processor=1)
    return AttentionTiles(decode, prefill)
