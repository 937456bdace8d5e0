"""V4's and V4.1's attention: to a window of tokens, and to entries that each stand for a group.

A rank computes its own heads, and the whole of the keys and of the indexer.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from deepseek_det_kernels.branch import Branch
from deepseek_det_kernels.compressed_format import (
    CompressedLayer,
    Compression,
    Entries,
    Places,
    Pooling,
    Selection,
    ring_length,
)
from deepseek_det_kernels.formats import Rotary
from deepseek_det_kernels.weight_formats import Weight

from ..config.model_config import CompressedAttentionConfig
from .cache_spec import GROUP_INPUTS, BufferSpec, CacheSpec, Extent
from .key_formats import Cache, KeyFormats
from .step import Step


class CompressedStep(Step, Protocol):
    rotary: Rotary  # the frequencies of layers without groups, and then those of the others

    @property
    def cache(self) -> Cache: ...

    @property
    def places(self) -> Places: ...


@dataclass(frozen=True, kw_only=True)
class Compressor:
    keys: Pooling
    indexer: Pooling | None = None  # V4 pools its index keys
    index_projection: Tensor | None = None  # V4.1 projects them from the entries
    index_norm: Tensor | None = None

    def kept_inputs(self, ratio: int) -> BufferSpec:
        overlaps = self.indexer is not None
        dims = sum(len(item.norm) for item in (self.keys, self.indexer) if item)
        extent = Extent(0, ratio * overlaps, ring_length(ratio, overlaps))
        return BufferSpec(GROUP_INPUTS, 1, 2 * dims * (1 + overlaps), torch.float32, extent)


class _Stored(NamedTuple):
    """The queries' inputs and the kernels' operands, which attention needs after `_store`."""

    q_latent: Tensor
    index_weights: Tensor | None
    layer: CompressedLayer


@dataclass(frozen=True, kw_only=True)
class CompressedAttention:
    shape: CompressedAttentionConfig
    formats: KeyFormats
    ratio: int  # of the entries that it attends to; 0 for the window alone
    down: Weight  # the queries' latent, stacked on the key
    q_norm: Tensor
    q_up: Weight  # the own heads, stacked on the indexer's
    key_norm: Tensor
    sinks: Tensor
    compressor_projection: Tensor | None  # stacked on that of the indexer's head weights
    compressor: Compressor | None  # if it makes its entries itself
    selection: Selection | None  # if it chooses among them itself
    head_groups: range  # that this rank projects
    group_output: Weight  # [own groups, own columns of a group, a group's heads * head_dim]
    output: Weight
    norm_eps: float
    is_draft_block: bool = False

    def cache_spec(self, dtype: torch.dtype) -> CacheSpec:
        page = self.shape.page
        buffers = self.formats.window.buffers(dtype, Extent(0, per_window_page=page))
        if self.compressor:
            buffers += self.formats.entries.buffers(dtype, Extent(self.ratio))
            if self.selection:
                buffers += self.formats.index_keys.buffers(dtype, Extent(self.ratio))
            if self.ratio > 1:
                buffers.append(self.compressor.kept_inputs(self.ratio))
        return CacheSpec(tuple(buffers), page=page, paged_window=self.shape.window)

    def _operands(self, step: CompressedStep, compressor_inputs: Tensor | None) -> CompressedLayer:
        """The kernels' view of the layer's own weights and buffers."""
        shape = self.shape
        cache = step.cache
        layer = CompressedLayer(
            sinks=self.sinks,
            scale=shape.scale,
            window=shape.window,
            key_norm=self.key_norm,
            eps=self.norm_eps,
            angles=step.rotary.table.unflatten(1, (2, 2, -1))[:, :, 1 if self.ratio else 0],
            page=shape.page,
            window_pages=cache.window_pages + 1,
            keys=self.formats.window.rows(cache),
            normalizes_queries=not shape.is_v41,
            uses_hadamard=not shape.is_v41,
        )
        if self.compressor is None or compressor_inputs is None:
            return layer
        index_keys = self.formats.index_keys.rows(cache) if self.selection else None
        kept = cache.matrix(GROUP_INPUTS) if self.ratio > 1 else None
        pooling = self.compressor.keys, self.compressor.indexer
        return layer._replace(
            entries=Entries(self.ratio, self.formats.entries.rows(cache), index_keys),
            compression=Compression(self.ratio, compressor_inputs, kept, *pooling),
        )

    def _make_entries(self, step: CompressedStep, layer: CompressedLayer, key: Tensor) -> None:
        ops = step.ops
        compressor = cast(Compressor, self.compressor)
        if compressor.index_norm is None:
            ops.compress(layer, step.places, None)
        else:
            latents = key.new_empty(key.shape)
            ops.compress(layer, step.places, latents)
            index_keys = ops.linear(latents, compressor.index_projection)
            ops.store_index_keys(index_keys, compressor.index_norm, layer, step.places)
        if step.places.has_long_run and self.ratio > 1:
            ops.keep_inputs(layer, step.places)

    def _store(self, step: Step, x: Tensor, branch: Branch, as_block: bool) -> _Stored:
        """Project x, keep the keys, and make the entries of the groups that end in this step.

        All but the queries' latent is left to `branch`.
        """
        step = cast(CompressedStep, step)
        ops = step.ops
        shape = self.shape
        all_tokens = step.parallel.all_tokens
        compressor_inputs = None
        if (projection := self.compressor_projection) is not None:
            with branch.aside():
                compressor_inputs = all_tokens(ops.linear(x, projection, out_dtype=torch.float32))
        projected = all_tokens(ops.linear(x, self.down))
        q_latent, key = projected.split([shape.q_lora_rank, shape.head_dim], 1)
        layer = self._operands(step, compressor_inputs)
        if as_block:
            block = Entries(1, layer.keys.unfilled(len(key)))
            layer = layer._replace(entries=block, is_draft_block=True)
        with branch.aside():
            ops.store_keys(key, layer, step.places)
            if self.compressor:
                self._make_entries(step, layer, key)
        weights = (
            compressor_inputs[:, -shape.index_heads :]
            if self.selection and compressor_inputs is not None
            else None
        )
        return _Stored(q_latent, weights, layer)

    def store(self, step: Step, x: Tensor) -> None:
        self._store(step, x, Branch(x.device, is_allowed=False), as_block=False)

    def _project_output(self, step: Step, out: Tensor) -> Tensor:
        gather = step.parallel.gather
        depth = self.group_output.shape[2]
        out = out.flatten(1)
        if out.shape[1] < depth:  # several ranks share a group
            out = gather(out)[:, self.head_groups.start * depth : self.head_groups.stop * depth]
        low_rank = step.ops.group_linear(out.unflatten(1, (-1, depth)), self.group_output)
        all_groups = step.parallel.gather_input(low_rank.flatten(1), step.ops.encoder(self.output))
        return step.parallel.gather_output(step.ops.linear(all_groups, self.output))

    def forward(
        self, step: Step, x: Tensor, entries: Entries | None
    ) -> tuple[Tensor, Entries | None]:
        ops = step.ops
        shape = self.shape
        branch = Branch(
            x.device, is_allowed=step.wanted is None and not step.parallel.shared_tokens
        )
        q_latent, index_weights, layer = self._store(step, x, branch, self.is_draft_block)
        entries = layer.entries or entries
        if step.wanted is not None:
            rows, step = step.wanted
            q_latent = q_latent[rows]
            index_weights = None if index_weights is None else index_weights[rows]
            entries = entries and entries.take(rows)
        places = cast(CompressedStep, step).places
        queries = ops.linear(ops.rms_norm(q_latent, self.q_norm, self.norm_eps), self.q_up)
        q_width = len(self.sinks) * shape.head_dim
        q = queries[:, :q_width].unflatten(1, (-1, shape.head_dim))
        index_q = None
        if self.selection:
            index_q = queries[:, q_width:].unflatten(1, (shape.index_heads, -1))
        q, index_q = ops.rotate_queries(q, index_q, layer, places)
        del queries
        branch.join()
        if self.selection and entries and index_q is not None and index_weights is not None:
            entries = ops.choose_entries(index_q, index_weights, entries, self.selection, places)
        layer = layer._replace(entries=entries if self.ratio or self.is_draft_block else None)
        return self._project_output(step, ops.attend_compressed(q, layer, places)), entries
