"""The trainer's `Step` for compressed attention.

The server's kernels fill a cache of the layer's own, and attend to it. The keys that they stored
are read back, and get the gradients of their formulas, straight through the cache's rounding.
The indexer's choice has no gradient. V4.1's entries go on to later layers in both forms.
"""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det.cache.pool import LayerCache
from deepseek_det.distributed.parallel import Parallel
from deepseek_det.layers.cache_spec import CacheSpec
from deepseek_det.layers.ops import pick_ops
from deepseek_det_kernels.compressed_format import (
    OWN_PAGE,
    POSITION,
    CompressedLayer,
    Compression,
    Entries,
    Places,
)
from deepseek_det_kernels.cpu.compressed.compressor import rotated
from deepseek_det_kernels.cpu.minifloats import read_keys
from deepseek_det_kernels.formats import NgramTable
from deepseek_det_kernels.transfer import Uploader

from ..backward.gradients import backward_pass, exactly
from ..backward.ops import trainer_ops
from ..backward.sparse import listed_key_gradients
from ..packed_batch import PackedBatch
from .engram import EngramTables, add_memory
from .hyper_connections import hyper_connect, join_copies
from .pages import Pages


def _key(angles: Tensor, eps: float, positions: Tensor, x: Tensor, norm: Tensor) -> Tensor:
    x = F.rms_norm(x.float(), norm.shape, norm.float(), eps)
    return rotated(x[:, None], angles, positions)[:, 0]


def _query(angles: Tensor, eps: float | None, positions: Tensor, q: Tensor) -> Tensor:
    """Normalize each head, if there is an `eps`, and rotate it."""
    q = q if eps is None else F.rms_norm(q, q.shape[2:], eps=eps)
    return rotated(q, angles, positions)


def _entries(
    angles: Tensor,
    eps: float,
    positions: Tensor,
    ratio: int,
    last_tokens: Tensor,
    inputs: Tensor,
    bias: Tensor | None,
    norm: Tensor,
) -> Tensor:
    dim = len(norm)
    starts = positions[last_tokens] + 1 - ratio
    if ratio == 1 and bias is None:
        return _key(angles, eps, starts, inputs[:, :dim], norm)
    width = dim if bias is None else bias.shape[1]
    tokens = last_tokens[:, None] + torch.arange(1 - ratio, 1, device=inputs.device)
    values, gates = inputs[:, : 2 * width][tokens].split(width, 2)
    gates = gates if bias is None else gates + bias
    if width > dim:  # the first halves belong to the next group's entry
        earlier_gates = gates[..., :dim].roll(1, 0)
        earlier_gates = earlier_gates.masked_fill(starts[:, None, None] == 0, -torch.inf)
        values = torch.cat([values[..., :dim].roll(1, 0), values[..., dim:]], 1)
        gates = torch.cat([earlier_gates, gates[..., dim:]], 1)
    return _key(angles, eps, starts, (gates.softmax(1) * values).sum(1), norm)


def _listed_keys(
    pages: Pages, window: int, ratio: int, chosen: Tensor | None, own: slice
) -> tuple[Tensor, Tensor]:
    """Return some tokens' keys, and which are unused. The entries follow all tokens' own keys."""
    all_positions = pages.places.tokens[:, POSITION]
    count_up = partial(torch.arange, device=all_positions.device)
    tokens = count_up(len(all_positions))[own, None]
    positions = all_positions[own, None]
    rows = tokens - count_up(window)
    is_unused = count_up(window) > positions
    if not ratio:
        return rows, is_unused
    if chosen is None:
        last_tokens = tokens - positions + (count_up(pages.places.longest // ratio) + 1) * ratio - 1
    else:
        last_tokens = tokens - pages.slots[own, None] + chosen[own]
    is_missing = count_up(last_tokens.shape[1]) >= (positions + 1) // ratio
    numbers = (all_positions % ratio == ratio - 1).cumsum(0) - 1
    entries = len(all_positions) + numbers[last_tokens.masked_fill(is_missing, 0)]
    return torch.cat([rows, entries], 1), torch.cat([is_unused, is_missing], 1)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pages: Pages, layer: CompressedLayer, q: Tensor, keys: Tensor, sinks: Tensor
    ) -> Tensor:
        entries = layer.entries
        chosen = entries.chosen if entries else None
        ratio = entries.ratio if entries else 0
        ctx.save_for_backward(q, keys, sinks, chosen)
        ctx.list_keys = partial(_listed_keys, pages, layer.window, ratio)
        ctx.turn = partial(rotated, angles=layer.angles, positions=pages.places.tokens[:, POSITION])
        ctx.scale = layer.scale
        return pick_ops(q.device.type, True).attend_compressed(q, layer, pages.places)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, keys, sinks, chosen = ctx.saved_tensors
        list_keys = partial(ctx.list_keys, chosen)
        grad = ctx.turn(grad)  # the output was turned backwards
        return None, None, *listed_key_gradients(grad, q, keys, list_keys, ctx.scale, sinks)


class CompressedTrainerStep:
    """Serves one layer, once. `entries` are the latest that a layer made, with their gradient."""

    parallel = Parallel()
    wanted = None

    def __init__(
        self,
        packed: PackedBatch,
        spec: CacheSpec,
        tables: EngramTables | None,
        entries: Tensor | None,
    ) -> None:
        device = packed.numerics.device
        pages = cast(Pages, packed.pages)
        self._pages = pages
        self._positions = pages.places.tokens[:, POSITION]
        self._dtype = packed.numerics.dtype
        self._exact = pick_ops(device.type, True)
        self._tables = tables
        self.entries = entries
        self.token_ids = cast(Tensor, packed.token_ids)
        self.rotary = packed.numerics.rotary
        self.places = pages.places
        sequences = len(pages.places.table) - 1
        self.cache = LayerCache(spec, pages.total * spec.page, device, sequences, pages.total)

    @property
    def ops(self) -> Any:
        """Made anew each time, as a kept one would tie the step and its cache into a cycle."""
        return replace(
            trainer_ops(self._positions.device.type),
            hyper_connect=hyper_connect,
            join_copies=join_copies,
            store_keys=self._store_keys,
            compress=self._compress,
            store_index_keys=torch.no_grad()(self._exact.store_index_keys),
            add_memory=add_memory,
            keep_inputs=lambda layer, places: None,  # no step follows
            rotate_queries=self._rotate_queries,
            choose_entries=torch.no_grad()(self._exact.choose_entries),
            attend_compressed=self._attend,
        )

    def _store_keys(self, key: Tensor, layer: CompressedLayer, places: Places) -> None:
        with torch.no_grad():
            self._exact.store_keys(key, layer, places)
        rows = places.tokens[:, OWN_PAGE] * layer.page + self._positions % layer.page
        stored = read_keys(layer.keys, rows, self._dtype)
        formula = partial(_key, layer.angles, layer.eps, self._positions)
        (self._keys,) = exactly([stored], formula, key, layer.key_norm)

    def _compress(self, layer: CompressedLayer, places: Places, latents: Tensor | None) -> None:
        with torch.no_grad():
            self._exact.compress(layer, places, latents)
        ratio, inputs, _, (bias, norm), _ = cast(Compression, layer.compression)
        ends = np.flatnonzero(self._pages.positions % ratio == ratio - 1)
        (last_tokens,) = Uploader(inputs.device)(ends)
        rows = self._pages.slots[last_tokens] // ratio
        stored = read_keys(cast(Entries, layer.entries).keys, rows, self._dtype)
        formula = partial(_entries, layer.angles, layer.eps, self._positions, ratio, last_tokens)
        (self.entries,) = exactly([stored], formula, inputs, bias, norm)

    def _rotate_queries(
        self, q: Tensor, index_q: Tensor | None, layer: CompressedLayer, places: Places
    ) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad():
            turned, index_q = self._exact.rotate_queries(q, index_q, layer, places)
        eps = layer.eps if layer.normalizes_queries else None
        formula = partial(_query, layer.angles, eps, self._positions)
        return exactly([turned], formula, q)[0], index_q

    def _attend(self, q: Tensor, layer: CompressedLayer, places: Places) -> Tensor:
        keys = torch.cat([self._keys, cast(Tensor, self.entries)]) if layer.entries else self._keys
        return _Attend.apply(self._pages, layer, q, keys, layer.sinks)

    def look_up_ngrams(self, table: NgramTable, runs: range, dtype: torch.dtype) -> Tensor:
        tables = cast(EngramTables, self._tables)
        return tables.look_up(table, self.token_ids, self.places, runs, dtype)

    def note_experts(self, ids: Tensor) -> None:
        pass
