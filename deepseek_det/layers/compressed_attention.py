"""DeepSeek-V4's attention: to a window of tokens, and to entries that each stand for a group.

A rank computes its own heads, and the whole of the keys and of the indexer.
"""

from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from deepseek_det_kernels.compressed_format import (
    E2M1,
    E4M3,
    CompressedLayer,
    Compression,
    IndexRows,
    KeyRows,
    Places,
    Pooling,
    ring_length,
)
from deepseek_det_kernels.formats import Rotary
from deepseek_det_kernels.weight_formats import Weight

from ..config.model_config import CompressedAttentionConfig
from .cache_spec import (
    GROUP_INPUTS,
    INDEX_KEYS,
    INDEX_SCALES,
    KEY_SCALES,
    KEYS,
    VALUES,
    BufferSpec,
    CacheSpec,
    Extent,
)
from .step import Step


class Cache(Protocol):
    window_pages: int

    def matrix(self, name: str) -> Tensor: ...


class CompressedStep(Step, Protocol):
    rotary: Rotary  # the frequencies of layers without groups, and then those of the others

    @property
    def cache(self) -> Cache: ...

    @property
    def places(self) -> Places: ...


@dataclass(frozen=True, kw_only=True)
class Compressor:
    projection: Tensor  # gives `Compression.inputs`
    keys: Pooling
    indexer: Pooling | None

    @property
    def ratio(self) -> int:
        return len(self.keys.bias)

    def input_buffer(self) -> BufferSpec:
        overlaps = self.indexer is not None
        width = sum(2 * item.bias.shape[1] for item in (self.keys, self.indexer) if item)
        extent = Extent(0, self.ratio * overlaps, ring_length(self.ratio, overlaps))
        return BufferSpec(GROUP_INPUTS, 1, width, torch.float32, extent)


@dataclass(frozen=True, kw_only=True)
class CompressedAttention:
    shape: CompressedAttentionConfig
    down: Weight  # the queries' latent, stacked on the key
    q_norm: Tensor
    q_up: Weight  # the own heads, stacked on the indexer's
    key_norm: Tensor
    sinks: Tensor
    compressor: Compressor | None
    groups: range  # of heads, that this rank projects
    group_output: Tensor  # [own groups, own columns of a group, a group's heads * head_dim]
    output: Weight
    norm_eps: float

    def cache_spec(self, dtype: torch.dtype) -> CacheSpec:
        shape = self.shape
        compressor = self.compressor
        ratio = compressor.ratio if compressor else 0
        keys = Extent(ratio, per_window_page=shape.page)
        plain_dim = shape.head_dim - shape.rope_dim
        buffers = [
            BufferSpec(VALUES, 1, plain_dim, torch.uint8 if shape.rounds_keys else dtype, keys),
            BufferSpec(KEYS, 1, shape.rope_dim, dtype, keys),
        ]
        if shape.rounds_keys:
            runs = 1 << ((plain_dim - 1) // E4M3.run).bit_length()  # rows stay aligned
            buffers.append(BufferSpec(KEY_SCALES, 1, runs, torch.uint8, keys))
        if compressor:
            buffers.append(compressor.input_buffer())
        if compressor and compressor.indexer:
            dim = shape.index_head_dim
            entries = Extent(ratio)
            if shape.rounds_keys:
                buffers.append(BufferSpec(INDEX_KEYS, 1, dim // 2, torch.uint8, entries))
                buffers.append(BufferSpec(INDEX_SCALES, 1, dim // E2M1.run, torch.uint8, entries))
            else:
                buffers.append(BufferSpec(INDEX_KEYS, 1, dim, dtype, entries))
        return CacheSpec(tuple(buffers), page=shape.page)

    def _layer(self, step: CompressedStep, x: Tensor) -> CompressedLayer:
        shape = self.shape
        cache = step.cache
        compressor = self.compressor
        key_scales = cache.matrix(KEY_SCALES) if shape.rounds_keys else None
        layer = CompressedLayer(
            sinks=self.sinks,
            scale=shape.scale,
            window=shape.window,
            key_norm=self.key_norm,
            eps=self.norm_eps,
            angles=step.rotary.table.unflatten(1, (2, 2, -1))[:, :, 1 if compressor else 0],
            page=shape.page,
            window_pages=cache.window_pages + 1,
            keys=KeyRows(cache.matrix(VALUES), cache.matrix(KEYS), key_scales),
        )
        if compressor is None:
            return layer
        inputs = step.ops.linear(x, compressor.projection, out_dtype=torch.float32)
        kept = cache.matrix(GROUP_INPUTS)
        compression = Compression(inputs, kept, compressor.keys, compressor.indexer)
        if compressor.indexer is None:
            return layer._replace(compression=compression)
        index_scales = cache.matrix(INDEX_SCALES) if shape.rounds_keys else None
        return layer._replace(
            compression=compression,
            index_keys=IndexRows(cache.matrix(INDEX_KEYS), index_scales),
            top_k=shape.index_top_k,
        )

    def _project_output(self, step: Step, out: Tensor) -> Tensor:
        gather = step.parallel.gather
        depth = self.group_output.shape[2]
        out = out.flatten(1)
        if out.shape[1] < depth:  # several ranks share a group
            out = gather(out)[:, self.groups.start * depth : self.groups.stop * depth]
        low_rank = step.ops.head_product(out.unflatten(1, (-1, depth)), self.group_output.mT)
        all_groups = step.parallel.gather_input(low_rank.flatten(1), step.ops.encoder(self.output))
        return gather(step.ops.linear(all_groups, self.output))

    def store(self, step: Step, x: Tensor) -> tuple[Tensor, CompressedLayer]:
        """Keep the keys, and pool the groups that end in this step. Returns the queries' latent."""
        step = cast(CompressedStep, step)
        ops = step.ops
        shape = self.shape
        q_latent, key = ops.linear(x, self.down).split([shape.q_lora_rank, shape.head_dim], 1)
        layer = self._layer(step, x)
        ops.store_keys(key, layer, step.places)
        if layer.compression:
            ops.compress(layer, step.places)
            if step.places.has_long_run:
                ops.keep_inputs(layer, step.places)
        return q_latent, layer

    def forward(self, step: Step, x: Tensor) -> Tensor:
        ops = step.ops
        shape = self.shape
        q_latent, layer = self.store(step, x)
        if step.wanted is not None:
            rows, step = step.wanted
            q_latent = q_latent[rows]
            if compression := layer.compression:  # its inputs end with the indexer's head weights
                compression = compression._replace(inputs=compression.inputs[rows])
                layer = layer._replace(compression=compression)
        places = cast(CompressedStep, step).places
        queries = ops.linear(ops.rms_norm(q_latent, self.q_norm, self.norm_eps), self.q_up)
        q_width = len(self.sinks) * shape.head_dim
        q = queries[:, :q_width].unflatten(1, (-1, shape.head_dim))
        index_q = None
        if layer.index_keys:
            index_q = queries[:, q_width:].unflatten(1, (shape.index_heads, -1))
        q, index_q = ops.rotate_queries(q, index_q, layer, places)
        del queries
        chosen = None if index_q is None else ops.choose_entries(index_q, layer, places)
        return self._project_output(step, ops.attend_compressed(q, layer, places, chosen))
