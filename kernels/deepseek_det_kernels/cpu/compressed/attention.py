"""Compressed attention: to the window, and then to entries in the order of their positions.

Reduction order: `indexer.py`'s for the choice of entries, and `attention.py`'s over those keys.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...attention.plan import Spans
from ...compressed_format import (
    E2M1,
    POSITION,
    RUN_START,
    RUN_STOP,
    TABLE_ROW,
    CompressedLayer,
    Entries,
    KeyRows,
    Places,
    Selection,
)
from ...formats import Operands
from .. import attention
from ..indexer import SLAB, Score, best_positions, index_scores, ranked
from ..minifloats import decode, encode, hadamard, read_keys
from ..norm import RmsNorm, rms_norm
from .compressor import rotated, window_pages

MOST_LISTED = 2**22  # keys of all tokens at a time


def rotate_queries(
    q: Tensor,
    index_q: Tensor | None,
    layer: CompressedLayer,
    places: Places,
    *,
    rms_norm: RmsNorm = rms_norm,
) -> tuple[Tensor, Tensor | None]:
    positions = places.tokens[:, POSITION]
    if layer.normalizes_queries:
        q = rms_norm(q, q.new_ones(()), layer.eps)
    q = rotated(q, layer.angles, positions)
    if index_q is None:
        return q, None
    index_q = rotated(index_q, layer.angles, positions)
    if layer.keys.rounding:
        index_q = hadamard(index_q) if layer.uses_hadamard else index_q
        index_q = decode(*encode(index_q, E2M1), E2M1, q.dtype)
    return q, index_q


def _best_blocks(scores: Tensor, counts: Tensor, selection: Selection) -> Tensor:
    size = selection.block_size
    blocks = pad(scores, (0, -scores.shape[1] % size), value=-torch.inf)
    best = blocks.unflatten(1, (-1, size)).amax(2)
    best[torch.arange(len(best)), (counts - 1) // size] = torch.inf
    return best_positions(best, selection.top_blocks)


def _among_blocks(scores: Tensor, blocks: Tensor, size: int) -> Tensor:
    is_listed = torch.zeros(len(scores), scores.shape[1] + blocks.shape[1], dtype=torch.bool)
    is_listed.scatter_(1, blocks.long(), True)
    return scores.masked_fill(~is_listed[:, torch.arange(scores.shape[1]) // size], -torch.inf)


def choose_entries(
    index_q: Tensor,
    weights: Tensor,
    entries: Entries,
    selection: Selection,
    places: Places,
    *,
    score: Score = index_scores,
) -> Entries:
    ratio = entries.ratio
    top_k = selection.top_k
    rows = places.tokens[:, TABLE_ROW]
    counts = (places.tokens[:, POSITION] + 1) // ratio
    last_slots = places.table[:, ratio - 1 :: ratio]
    chosen = rows.new_zeros(len(rows), top_k)
    first = min(top_k, last_slots.shape[1])
    chosen[:, :first] = last_slots[rows, :first]
    if selection.top_blocks:
        all_blocks = torch.arange(selection.top_blocks, dtype=rows.dtype).repeat(len(rows), 1)
        entries = entries._replace(candidates=all_blocks)
    candidates = cast(Tensor, entries.candidates)
    for row in rows[counts > top_k].unique():
        tokens = ((rows == row) & (counts > top_k)).nonzero()[:, 0]
        slots = last_slots[row, : int(counts[tokens].max())]
        k = read_keys(cast(KeyRows, entries.index_keys), slots // ratio, index_q.dtype)
        for some in tokens.split(max(SLAB // (len(k) * index_q.shape[1]), 1)):
            scores = ranked(score(index_q[some], weights[some], k), counts[some])
            if selection.top_blocks:
                blocks = _best_blocks(scores, counts[some], selection)
                candidates[some, : blocks.shape[1]] = blocks.int()
            elif selection.reads_candidates:
                scores = _among_blocks(scores, candidates[some], selection.block_size)
            chosen[some] = slots[best_positions(scores, top_k)]
    return entries._replace(chosen=chosen)


def entry_rows(layer: CompressedLayer, places: Places, own: slice) -> tuple[Tensor, Tensor]:
    """Each token's entries [tokens, any], and how many of them count."""
    entries = cast(Entries, layer.entries)
    tokens = places.tokens[own]
    if layer.is_draft_block:
        counts = tokens[:, RUN_STOP] - tokens[:, RUN_START]
        firsts = torch.arange(len(places.tokens))[own] - tokens[:, POSITION] + tokens[:, RUN_START]
        return firsts[:, None] + torch.arange(int(counts.max())), counts
    ratio = entries.ratio
    counts = (tokens[:, POSITION] + 1) // ratio
    if entries.chosen is not None:
        return entries.chosen[own] // ratio, counts.clamp(max=entries.chosen.shape[1])
    last_slots = places.table[:, ratio - 1 :: ratio][:, : int(counts.max())]
    return last_slots[tokens[:, TABLE_ROW]] // ratio, counts


def window_rows(layer: CompressedLayer, places: Places, own: slice) -> tuple[Tensor, Tensor]:
    """Each token's window [tokens, any], and how many of those keys count."""
    tokens = places.tokens[own]
    last = tokens[:, POSITION, None]
    if layer.is_draft_block:
        last = (tokens[:, RUN_START, None] - 1).clamp(min=0)
    counts = (last + 1).clamp(max=layer.window)
    positions = last + 1 - counts + torch.arange(int(counts.max()))
    rows = window_pages(tokens, positions, last, layer.page) * layer.page + positions % layer.page
    return rows, counts[:, 0]


def _key_rows(layer: CompressedLayer, places: Places, own: slice) -> tuple[Tensor, Tensor]:
    """Each token's keys, and how many. The entries' rows are counted after the window pages'."""
    rows, near = window_rows(layer, places, own)
    width = rows.shape[1]
    counts = near
    if layer.entries:
        entries, far = entry_rows(layer, places, own)
        rows = torch.cat([rows, entries + len(layer.keys.codes)], 1)
        counts = near + far
    keys = torch.arange(int(counts.max()))
    keys = torch.where(keys < counts[:, None], keys, 0)  # spare places repeat the first key
    return rows.gather(1, keys + (keys >= near[:, None]) * (width - near[:, None])), counts


def attend(q: Tensor, layer: CompressedLayer, places: Places) -> Tensor:
    most_entries = places.longest // layer.entries.ratio if layer.entries else 0
    size = max(MOST_LISTED // (layer.window + most_entries), 1)
    first_entry = len(layer.keys.codes)
    outputs = []
    for start in range(0, len(places.tokens), size):
        own = slice(start, start + size)
        rows, counts = _key_rows(layer, places, own)
        distinct, table = rows.unique(return_inverse=True)
        keys = read_keys(layer.keys, distinct[distinct < first_entry], q.dtype)
        if layer.entries:
            entries = distinct[distinct >= first_entry] - first_entry
            keys = torch.cat([keys, read_keys(layer.entries.keys, entries, q.dtype)])
        keys = keys[:, None]
        each = np.arange(len(rows))
        decodes = Spans(each, np.ones_like(each), counts.numpy() - 1, each)
        dense = Operands(q[own], keys, keys, layer.scale, sinks=layer.sinks)
        outputs.append(attention.attend(dense, table, decodes))
    return rotated(torch.cat(outputs), layer.angles, places.tokens[:, POSITION], sign=-1)
