"""DeepSeek-V4's attention: to the window, and then to entries in the order of their positions.

Reduction order: `indexer.py`'s for the choice of entries, and `attention.py`'s over those keys.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..attention.plan import Spans
from ..compressed_format import (
    E2M1,
    E4M3,
    POSITION,
    TABLE_ROW,
    CompressedLayer,
    Compression,
    IndexRows,
    KeyRows,
    Places,
)
from ..formats import Operands
from . import attention
from .compressor import rotated, window_pages
from .indexer import SLAB, best_positions
from .minifloats import decode, encode, hadamard
from .norm import rms_norm

MOST_LISTED = 2**22  # keys of all tokens at a time


def rotate_queries(
    q: Tensor, index_q: Tensor | None, layer: CompressedLayer, places: Places
) -> tuple[Tensor, Tensor | None]:
    positions = places.tokens[:, POSITION]
    q = rotated(rms_norm(q, q.new_ones(()), layer.eps), layer.angles, positions)
    if index_q is None or layer.index_keys is None:
        return q, None
    index_q = rotated(index_q, layer.angles, positions)
    if layer.index_keys.scales is not None:
        index_q = decode(*encode(hadamard(index_q), E2M1), E2M1, q.dtype)
    return q, index_q


def _index_keys(stored: IndexRows, entries: Tensor, dtype: torch.dtype) -> Tensor:
    values = stored.values[entries]
    if stored.scales is None:
        return values
    codes = torch.stack([values & 15, values >> 4], -1).flatten(-2)
    return decode(codes, stored.scales[entries], E2M1, dtype)


def choose_entries(index_q: Tensor, layer: CompressedLayer, places: Places) -> Tensor:
    compression = cast(Compression, layer.compression)
    ratio = compression.ratio
    top_k = layer.top_k
    weights = compression.inputs[:, compression.kept.shape[1] :]
    rows = places.tokens[:, TABLE_ROW]
    counts = (places.tokens[:, POSITION] + 1) // ratio
    last_slots = places.table[:, ratio - 1 :: ratio]
    chosen = rows.new_zeros(len(rows), top_k)
    first = min(top_k, last_slots.shape[1])
    chosen[:, :first] = last_slots[rows, :first]
    for row in rows[counts > top_k].unique():
        tokens = ((rows == row) & (counts > top_k)).nonzero()[:, 0]
        slots = last_slots[row, : int(counts[tokens].max())]
        k = _index_keys(cast(IndexRows, layer.index_keys), slots // ratio, index_q.dtype)
        for some in tokens.split(max(SLAB // (len(k) * index_q.shape[1]), 1)):
            best = best_positions(index_q[some], weights[some], k, counts[some], top_k)
            chosen[some] = slots[best]
    return chosen


def _keys(stored: KeyRows, rows: Tensor) -> Tensor:
    plain = stored.plain[rows]
    if stored.scales is not None:
        plain = decode(plain, stored.scales[rows], E4M3, stored.rotary.dtype)
    return torch.cat([plain, stored.rotary[rows]], 1)


def _key_rows(
    layer: CompressedLayer, window: int, tokens: Tensor, table: Tensor, chosen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each token's rows of the stored keys, with its first one in spare places; and how many."""
    stops = tokens[:, POSITION, None] + 1
    near = stops.clamp(max=window)
    ratio = layer.compression.ratio if layer.compression else 0
    far = stops // ratio if ratio else torch.zeros_like(stops)
    if chosen is not None:
        far = far.clamp(max=layer.top_k)
    keys = torch.arange(int((near + far).max()))
    keys = torch.where(keys < near + far, keys, 0)
    positions = stops - near + keys
    rows = window_pages(tokens, positions, layer.page) * layer.page + positions % layer.page
    if far.any():
        groups = (keys - near).clamp_(min=0)
        if chosen is None:
            slots = table[tokens[:, TABLE_ROW, None], groups * ratio + ratio - 1]
        else:
            slots = chosen.gather(1, groups)
        rows = torch.where(keys < near, rows, layer.first_entry + slots // ratio)
    return rows, (near + far)[:, 0]


def attend(q: Tensor, layer: CompressedLayer, places: Places, chosen: Tensor | None) -> Tensor:
    ratio = layer.compression.ratio if layer.compression else places.longest
    size = max(MOST_LISTED // (layer.window + places.longest // ratio), 1)
    outputs = []
    for start in range(0, len(places.tokens), size):
        own = slice(start, start + size)
        own_chosen = None if chosen is None else chosen[own]
        tokens = places.tokens[own]
        rows, counts = _key_rows(layer, layer.window, tokens, places.table, own_chosen)
        distinct, table = rows.unique(return_inverse=True)
        keys = _keys(layer.keys, distinct)[:, None]
        each = np.arange(len(tokens))
        decodes = Spans(each, np.ones_like(each), counts.numpy() - 1, each)
        dense = Operands(q[own], keys, keys, layer.scale, sinks=layer.sinks)
        outputs.append(attention.attend(dense, table, decodes))
    return rotated(torch.cat(outputs), layer.angles, places.tokens[:, POSITION], sign=-1)
