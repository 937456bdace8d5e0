"""The cache of compressed attention: the window's keys, the groups' inputs, and their entries.

Reduction order: an entry's softmax, and its weighted values, are `tree_sum`s over its tokens.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from ...compressed_format import (
    EARLIER_PAGE,
    OWN_PAGE,
    POSITION,
    RUN_START,
    RUN_STOP,
    SHORT_RUN,
    TABLE_ROW,
    CompressedLayer,
    Compression,
    Entries,
    KeyRows,
    Places,
    Pooling,
)
from ..minifloats import hadamard, write_keys
from ..norm import RmsNorm, rms_norm
from ..primitives import tree_sum

Pool = Callable[[Tensor, Tensor], Tensor]


def rotated(x: Tensor, angles: Tensor, positions: Tensor, sign: int = 1) -> Tensor:
    """RoPE on the last columns of x [tokens, heads, dim]. A sign of -1 undoes it."""
    cos, sin = angles[positions, None].unbind(2)
    sin = sin * sign
    plain, rotary = x.split([x.shape[2] - 2 * cos.shape[2], 2 * cos.shape[2]], 2)
    first, second = rotary.float().unflatten(2, (-1, 2)).unbind(3)
    pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], 3)
    return torch.cat([plain, pairs.flatten(2).to(x.dtype)], 2)


def window_pages(tokens: Tensor, positions: Tensor, last: Tensor, page: int) -> Tensor:
    """The window pages of `positions` [tokens, any], in the page of `last` or the one before."""
    is_own = positions // page == last // page
    return torch.where(is_own, tokens[:, OWN_PAGE, None], tokens[:, EARLIER_PAGE, None])


def _kept_rows(layer: CompressedLayer, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Where the inputs of `positions` [tokens, any] are kept, and whether with a window page."""
    compression = cast(Compression, layer.compression)
    edge = compression.ratio * compression.overlaps
    in_edge = positions % layer.page - (layer.page - edge)
    pages = window_pages(tokens, positions, tokens[:, POSITION, None], layer.page)
    edge_rows = pages * edge + in_edge
    rings = layer.window_pages * edge + tokens[:, TABLE_ROW, None] * compression.ring
    is_edge = in_edge >= 0
    return torch.where(is_edge, edge_rows, rings + positions % compression.ring), is_edge


def _keep(layer: CompressedLayer, places: Places, is_late: bool) -> None:
    compression = layer.compression
    if compression is None or compression.kept is None:
        return
    tokens = places.tokens
    rows, is_edge = (x[:, 0] for x in _kept_rows(layer, tokens, tokens[:, POSITION, None]))
    if is_late:
        chosen = tokens[:, RUN_STOP] - tokens[:, POSITION] <= compression.ring
    else:
        chosen = is_edge | (tokens[:, RUN_STOP] - tokens[:, RUN_START] <= SHORT_RUN)
    compression.kept[rows[chosen]] = compression.inputs[chosen, : compression.kept.shape[1]]


def store_keys(
    key: Tensor, layer: CompressedLayer, places: Places, *, rms_norm: RmsNorm = rms_norm
) -> None:
    places = places._replace(tokens=places.tokens[: len(key)])
    positions = places.tokens[:, POSITION]
    key = rotated(rms_norm(key, layer.key_norm, layer.eps)[:, None], layer.angles, positions)
    rows = places.tokens[:, OWN_PAGE] * layer.page + positions % layer.page
    if layer.is_draft_block:
        write_keys(cast(Entries, layer.entries).keys, torch.arange(len(key)), key[:, 0])
    else:
        write_keys(layer.keys, rows, key[:, 0])
    _keep(layer, places, is_late=False)


def keep_inputs(layer: CompressedLayer, places: Places) -> None:
    _keep(layer, places, is_late=True)


def _pool(gates: Tensor, values: Tensor) -> Tensor:
    weights = (gates - gates.amax(2, keepdim=True)).contiguous().exp_()
    return tree_sum(weights * values) / tree_sum(weights)


def _pooled(inputs: Tensor, positions: Tensor, pooling: Pooling, ratio: int, pool: Pool) -> Tensor:
    """The entries [entries, 1, dim] of `inputs` [entries, tokens, width], before their norm."""
    dim = len(pooling.norm)
    width = dim * positions.shape[1] // ratio
    values = inputs[..., :width]
    if ratio > 1:
        gates = inputs[..., width : 2 * width]
        if pooling.bias is not None:
            gates = gates + pooling.bias[positions % ratio]
        if width > dim:  # the earlier group's first halves, and the own group's second
            values = torch.cat([values[:, :ratio, :dim], values[:, ratio:, dim:]], 1)
            gates = torch.cat([gates[:, :ratio, :dim], gates[:, ratio:, dim:]], 1)
        is_missing = positions[..., None] < 0
        values = values.masked_fill(is_missing, 0).mT
        gates = gates.masked_fill(is_missing, -torch.inf).mT
        values = pool(gates, values).mT
    return values.to(pooling.norm.dtype)


def _ending_groups(places: Places, ratio: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last token, the first position and the entry of each group that ends in this step."""
    (last_tokens,) = (places.tokens[:, POSITION] % ratio == ratio - 1).nonzero(as_tuple=True)
    tokens = places.tokens[last_tokens]
    entries = places.table[tokens[:, TABLE_ROW], tokens[:, POSITION]] // ratio
    return last_tokens, tokens[:, POSITION] + 1 - ratio, entries


def compress(
    layer: CompressedLayer,
    places: Places,
    latents: Tensor | None = None,
    *,
    pool: Pool = _pool,
    rms_norm: RmsNorm = rms_norm,
) -> None:
    compression = cast(Compression, layer.compression)
    entries = cast(Entries, layer.entries)
    last_tokens, starts, rows = _ending_groups(places, compression.ratio)
    if latents is not None:
        latents.zero_()
    if not len(last_tokens):
        return
    tokens = places.tokens[last_tokens]
    steps = torch.arange(1 - compression.ratio * (1 + compression.overlaps), 1)
    positions = tokens[:, POSITION, None] + steps
    inputs = compression.inputs[(last_tokens[:, None] + steps).clamp_(min=0)]
    if compression.kept is not None:
        kept = compression.kept[_kept_rows(layer, tokens, positions)[0]]
        is_fresh = positions >= tokens[:, RUN_START, None]
        inputs = torch.where(is_fresh[..., None], inputs[..., : kept.shape[2]], kept)
    key = _pooled(inputs, positions, compression.keys, compression.ratio, pool)
    key = rms_norm(key, compression.keys.norm, layer.eps)
    if latents is not None:
        latents[last_tokens] = key[:, 0]
    write_keys(entries.keys, rows, rotated(key, layer.angles, starts)[:, 0])
    if compression.indexer and entries.index_keys:
        own_inputs = inputs[..., 4 * entries.keys.dim :]
        key = _pooled(own_inputs, positions, compression.indexer, compression.ratio, pool)
        key = rms_norm(key, compression.indexer.norm, layer.eps)
        key = rotated(key, layer.angles, starts)[:, 0]
        write_keys(entries.index_keys, rows, hadamard(key) if entries.index_keys.rounding else key)


def store_index_keys(
    key: Tensor,
    norm: Tensor,
    layer: CompressedLayer,
    places: Places,
    *,
    rms_norm: RmsNorm = rms_norm,
) -> None:
    entries = cast(Entries, layer.entries)
    last_tokens, starts, rows = _ending_groups(places, entries.ratio)
    if len(last_tokens):
        key = rotated(rms_norm(key[last_tokens, None], norm, layer.eps), layer.angles, starts)
        write_keys(cast(KeyRows, entries.index_keys), rows, key[:, 0])
