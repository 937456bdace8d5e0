"""DeepSeek-V4, under DeepSeek's own tensor names."""

from dataclasses import replace
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from deepseek_det_kernels.compressed_format import STREAMS, Pooling, StreamGate
from deepseek_det_kernels.formats import Weight
from deepseek_det_kernels.mxfp4_format import RUN, Mxfp4Weight

from ..config.model_config import (
    CompressedAttentionConfig,
    ExpertsConfig,
    HyperConnectionsConfig,
    ModelConfig,
)
from ..distributed.layout import Shard
from ..layers.clamped_mlp import ClampedExpertMlp, ListedExpertMlp
from ..layers.compressed_attention import CompressedAttention, Compressor
from ..layers.stream_decoder import StreamDecoder, StreamLayer, StreamMixer
from ..weights.table import Piece, WeightTable
from .blocks import key_heads, projection, split_stack
from .deepseek_v4_keys import read

__all__ = ["build", "build_prediction_layer", "read"]


def _float32(table: WeightTable, name: str, *shape: int) -> Tensor:
    return table.tensor(Piece(name, shape), dtype=torch.float32)


def _gate(
    config: ModelConfig, table: WeightTable, name: str, norm: str, only_reads: bool = False
) -> StreamGate:
    streams = cast(HyperConnectionsConfig, config.hyper_connections)
    gates = STREAMS if only_reads else STREAMS * (2 + STREAMS)
    return StreamGate(
        projection=_float32(table, f"{name}_fn", gates, STREAMS * config.hidden_size),
        bias=_float32(table, f"{name}_base", gates),
        scales=_float32(table, f"{name}_scale", 1 if only_reads else 3),
        norm=table.vector(f"{norm}.weight", config.hidden_size),
        norm_eps=config.norm_eps,
        eps=streams.eps,
        iterations=streams.iterations,
    )


def _compressor(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> Compressor:
    shape = cast(CompressedAttentionConfig, config.attention)
    hidden = config.hidden_size
    is_indexed = shape.indexed[layer]
    pieces: list[Piece] = []

    def pooling(name: str, dim: int) -> Pooling:
        width = dim * (1 + is_indexed)
        pieces.extend(Piece(f"{name}.{part}.weight", (width, hidden)) for part in ("wkv", "wgate"))
        bias = _float32(table, f"{name}.ape", shape.ratios[layer], width)
        return Pooling(bias, table.vector(f"{name}.norm.weight", dim))

    keys = pooling(f"{prefix}.compressor", shape.head_dim)
    index = None
    if is_indexed:
        index = pooling(f"{prefix}.indexer.compressor", shape.index_head_dim)
        pieces.append(Piece(f"{prefix}.indexer.weights_proj.weight", (shape.index_heads, hidden)))
    return Compressor(projection=table.tensor(*pieces), keys=keys, indexer=index)


def _attention(
    config: ModelConfig, table: WeightTable, prefix: str, layer: int
) -> CompressedAttention:
    shape = cast(CompressedAttentionConfig, config.attention)
    hidden = config.hidden_size
    rank = shape.q_lora_rank
    heads = table.shard.of(shape.heads, "attention heads")
    groups = key_heads(table.shard, shape.output_groups)
    q_width = shape.heads * shape.head_dim
    q_up = [projection(table, f"{prefix}.wq_b", q_width, rank)]
    if shape.indexed[layer]:
        index_width = shape.index_heads * shape.index_head_dim
        q_up.append(Piece(f"{prefix}.indexer.wq_b.weight", (index_width, rank)))
    q_down = Piece(f"{prefix}.wq_a.weight", (rank, hidden))
    key = Piece(f"{prefix}.wkv.weight", (shape.head_dim, hidden))
    low_rank = shape.output_groups * shape.output_rank
    group_output = projection(table, f"{prefix}.wo_a", low_rank, q_width // shape.output_groups)
    sinks = Piece(f"{prefix}.attn_sink", (shape.heads,), heads)
    return CompressedAttention(
        shape=shape,
        down=table.matrix(q_down, key),
        q_norm=table.vector(f"{prefix}.q_norm.weight", rank),
        q_up=table.matrix(*q_up),
        key_norm=table.vector(f"{prefix}.kv_norm.weight", shape.head_dim),
        sinks=table.tensor(sinks, dtype=torch.float32),
        compressor=_compressor(config, table, prefix, layer) if shape.ratios[layer] else None,
        groups=groups,
        group_output=table.tensor(group_output).unflatten(0, (len(groups), -1)),
        output=table.matrix(projection(table, f"{prefix}.wo_b", hidden, low_rank)),
        norm_eps=config.norm_eps,
    )


def _fp4_stack(table: WeightTable, matrices: list[list[Piece]], own: range) -> Mxfp4Weight:
    """A byte holds two weights, and `scale` has a byte for each run."""

    def as_bytes(piece: Piece, suffix: str, weights_per_byte: int) -> Piece:
        shape = piece.shape[0], piece.shape[1] // weights_per_byte
        return Piece(piece.name.removesuffix("weight") + suffix, shape, piece.rows)

    def stack(*form: Any) -> Tensor:
        stored = [[as_bytes(piece, *form) for piece in matrix] for matrix in matrices]
        table.leave_out(list(chain(*stored[: own.start], *stored[own.stop :])), fp8=False)
        return cast(Tensor, table.stack(stored[own.start : own.stop], False, torch.uint8))

    return Mxfp4Weight(stack("weight", 2).unflatten(2, (-1, RUN // 2)), stack("scale", RUN))


def _experts(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> ClampedExpertMlp:
    experts = cast(ExpertsConfig, config.experts)
    hidden = config.hidden_size
    owners, columns = table.expert_shard or (Shard(), table.shard)
    own = owners.of(experts.count, "routed experts")
    names = [f"{prefix}.experts.{index}" for index in range(experts.count)]

    def gate_up(name: str, shard: Shard) -> list[Piece]:
        rows = shard.of(experts.width, "columns of an expert")
        return [Piece(f"{name}.w{part}.weight", (experts.width, hidden), rows) for part in (1, 3)]

    def down(name: str, shard: Shard) -> list[Piece]:
        rows = shard.of(hidden, "hidden columns")
        return [Piece(f"{name}.w2.weight", (hidden, experts.width), rows)]

    def stack(matrices: list[list[Piece]]) -> Weight | Mxfp4Weight:
        if experts.fp4:
            return _fp4_stack(table, matrices, own)
        return split_stack(table, matrices, [], own)[0]

    is_listed = layer in experts.hash_layers
    if is_listed:
        listed = Piece(f"{prefix}.gate.tid2eid", (config.vocab_size, experts.routing.top_k))
        choice = table.tensor(listed, dtype=torch.int32)
    else:
        choice = _float32(table, f"{prefix}.gate.bias", experts.count)
    return (ListedExpertMlp if is_listed else ClampedExpertMlp)(
        router=table.tensor(Piece(f"{prefix}.gate.weight", (experts.count, hidden))),
        choice=choice,
        routing=experts.routing,
        gate_up=stack([gate_up(name, columns) for name in names]),
        down=stack([down(name, columns) for name in names]),
        shared_gate_up=table.matrix(*gate_up(f"{prefix}.shared_experts", table.shard)),
        shared_down=table.matrix(*down(f"{prefix}.shared_experts", table.shard)),
        limit=experts.gate_limit,
    )


def _layer(config: ModelConfig, table: WeightTable, prefix: str, index: int) -> StreamLayer:
    return StreamLayer(
        attention_gate=_gate(config, table, f"{prefix}.hc_attn", f"{prefix}.attn_norm"),
        attention=_attention(config, table, f"{prefix}.attn", index),
        mlp_gate=_gate(config, table, f"{prefix}.hc_ffn", f"{prefix}.ffn_norm"),
        mlp=_experts(config, table, f"{prefix}.ffn", index),
    )


def build(config: ModelConfig, table: WeightTable) -> StreamDecoder:
    vocab = config.vocab_size
    hidden = config.hidden_size
    layers = tuple(_layer(config, table, f"layers.{at}", at) for at in range(config.layers))
    columns = table.shard.of(hidden, "hidden columns")
    head_gate = _gate(config, table, "hc_head", "norm", only_reads=True)
    return StreamDecoder(
        embedding=table.tensor(Piece("embed.weight", (vocab, hidden), columns=columns)),
        layers=layers,
        head_gate=head_gate,
        norm=head_gate.norm,
        head=table.tensor(projection(table, "head", vocab, hidden)),
        norm_eps=config.norm_eps,
    )


def build_prediction_layer(
    config: ModelConfig, table: WeightTable, served: StreamDecoder
) -> StreamDecoder:
    """A layer with a window alone, and with the served model's embedding and head."""
    shape = cast(CompressedAttentionConfig, config.attention)
    shape = replace(shape, ratios=(*shape.ratios, 0), indexed=(*shape.indexed, False))
    hidden = config.hidden_size
    required = table.required
    mixer = StreamMixer(
        embedding_norm=table.vector("mtp.0.enorm.weight", hidden),
        hidden_norm=table.vector("mtp.0.hnorm.weight", hidden),
        embedding_projection=table.matrix(projection(table, "mtp.0.e_proj", hidden, hidden)),
        projection=table.matrix(projection(table, "mtp.0.h_proj", hidden, hidden)),
        norm_eps=config.norm_eps,
    )
    layer = _layer(replace(config, attention=shape), table, "mtp.0", config.layers)
    head_gate = _gate(config, table, "mtp.0.hc_head", "mtp.0.norm", only_reads=True)
    table.optional = frozenset(table.placements.keys() - required)
    return replace(served, mixer=mixer, layers=(layer,), head_gate=head_gate, norm=head_gate.norm)
