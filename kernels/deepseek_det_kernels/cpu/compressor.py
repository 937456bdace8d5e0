"""DeepSeek-V4's cache: the window's keys, the groups' inputs, and the entries pooled from them.

Reduction order: an entry's softmax, and its weighted values, are `tree_sum`s over its tokens.
"""

from typing import cast

import torch
from torch import Tensor

from ..compressed_format import (
    E2M1,
    E4M3,
    EARLIER_PAGE,
    OWN_PAGE,
    POSITION,
    RUN_START,
    RUN_STOP,
    SHORT_RUN,
    TABLE_ROW,
    CompressedLayer,
    Compression,
    KeyRows,
    Places,
    Pooling,
)
from .minifloats import encode, hadamard
from .norm import rms_norm
from .primitives import tree_sum


def rotated(x: Tensor, angles: Tensor, positions: Tensor, sign: int = 1) -> Tensor:
    """RoPE on the last columns of x [tokens, heads, dim]. A sign of -1 undoes it."""
    cos, sin = angles[positions, None].unbind(2)
    sin = sin * sign
    plain, rotary = x.split([x.shape[2] - 2 * cos.shape[2], 2 * cos.shape[2]], 2)
    first, second = rotary.float().unflatten(2, (-1, 2)).unbind(3)
    pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], 3)
    return torch.cat([plain, pairs.flatten(2).to(x.dtype)], 2)


def window_pages(tokens: Tensor, positions: Tensor, page: int) -> Tensor:
    """Of `positions` [tokens, any], which lie in each token's page or the one before."""
    is_own = positions // page == tokens[:, POSITION, None] // page
    return torch.where(is_own, tokens[:, OWN_PAGE, None], tokens[:, EARLIER_PAGE, None])


def _write_keys(keys: KeyRows, rows: Tensor, x: Tensor) -> None:
    plain, rotary = x.split([keys.plain.shape[1], keys.rotary.shape[1]], 1)
    if keys.scales is not None:
        plain, scales = encode(plain, E4M3)
        keys.scales[rows, : scales.shape[1]] = scales
    keys.plain[rows] = plain
    keys.rotary[rows] = rotary


def _kept_rows(layer: CompressedLayer, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Where the inputs of `positions` [tokens, any] are kept, and whether with a window page."""
    compression = cast(Compression, layer.compression)
    edge = compression.ratio * compression.overlaps
    in_edge = positions % layer.page - (layer.page - edge)
    edge_rows = window_pages(tokens, positions, layer.page) * edge + in_edge
    rings = layer.window_pages * edge + tokens[:, TABLE_ROW, None] * compression.ring
    is_edge = in_edge >= 0
    return torch.where(is_edge, edge_rows, rings + positions % compression.ring), is_edge


def _keep(layer: CompressedLayer, places: Places, is_late: bool) -> None:
    compression = cast(Compression, layer.compression)
    tokens = places.tokens
    rows, is_edge = (x[:, 0] for x in _kept_rows(layer, tokens, tokens[:, POSITION, None]))
    if is_late:
        chosen = tokens[:, RUN_STOP] - tokens[:, POSITION] <= compression.ring
    else:
        chosen = is_edge | (tokens[:, RUN_STOP] - tokens[:, RUN_START] <= SHORT_RUN)
    compression.kept[rows[chosen]] = compression.inputs[chosen, : compression.kept.shape[1]]


def store_keys(key: Tensor, layer: CompressedLayer, places: Places) -> None:
    places = places._replace(tokens=places.tokens[: len(key)])
    positions = places.tokens[:, POSITION]
    key = rotated(rms_norm(key, layer.key_norm, layer.eps)[:, None], layer.angles, positions)
    rows = places.tokens[:, OWN_PAGE] * layer.page + positions % layer.page
    _write_keys(layer.keys, rows, key[:, 0])
    if layer.compression:
        _keep(layer, places, is_late=False)


def keep_inputs(layer: CompressedLayer, places: Places) -> None:
    _keep(layer, places, is_late=True)


def _pooled(inputs: Tensor, positions: Tensor, pooling: Pooling, layer: CompressedLayer) -> Tensor:
    """`inputs` is [entries, tokens, width], and `positions` [entries, tokens]."""
    ratio, width = pooling.bias.shape
    dim = len(pooling.norm)
    values = inputs[..., :width]
    gates = inputs[..., width : 2 * width] + pooling.bias[positions % ratio]
    if width > dim:  # the earlier group's first halves, and the own group's second
        values = torch.cat([values[:, :ratio, :dim], values[:, ratio:, dim:]], 1)
        gates = torch.cat([gates[:, :ratio, :dim], gates[:, ratio:, dim:]], 1)
    is_missing = positions[..., None] < 0
    values = values.masked_fill(is_missing, 0).mT
    gates = gates.masked_fill(is_missing, -torch.inf).mT
    weights = (gates - gates.amax(2, keepdim=True)).contiguous().exp_()
    entries = (tree_sum(weights * values) / tree_sum(weights)).mT.to(pooling.norm.dtype)
    return rotated(rms_norm(entries, pooling.norm, layer.eps), layer.angles, positions[:, -ratio])


def compress(layer: CompressedLayer, places: Places) -> None:
    compression = cast(Compression, layer.compression)
    ratio = compression.ratio
    (last_tokens,) = (places.tokens[:, POSITION] % ratio == ratio - 1).nonzero(as_tuple=True)
    if not len(last_tokens):
        return
    tokens = places.tokens[last_tokens]
    steps = torch.arange(1 - ratio * (1 + compression.overlaps), 1)
    positions = tokens[:, POSITION, None] + steps
    kept = compression.kept[_kept_rows(layer, tokens, positions)[0]]
    fresh = compression.inputs[(last_tokens[:, None] + steps).clamp_(min=0), : kept.shape[2]]
    inputs = torch.where((positions >= tokens[:, RUN_START, None])[..., None], fresh, kept)
    entries = places.table[tokens[:, TABLE_ROW], tokens[:, POSITION]] // ratio
    key = _pooled(inputs, positions, compression.keys, layer)[:, 0]
    _write_keys(layer.keys, layer.first_entry + entries, key)
    if compression.indexer and layer.index_keys:
        inputs = inputs[..., 2 * compression.keys.bias.shape[1] :]
        key = _pooled(inputs, positions, compression.indexer, layer)[:, 0]
        if layer.index_keys.scales is not None:
            codes, layer.index_keys.scales[entries] = encode(hadamard(key), E2M1)
            key = codes[:, 0::2] | codes[:, 1::2] << 4
        layer.index_keys.values[entries] = key
