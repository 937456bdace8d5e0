"""DeepSeek-V4, under DeepSeek's own tensor names."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from deepseek_det_kernels.compressed_format import Pooling
from deepseek_det_kernels.formats import HC_COPIES, Activation, HyperConnectionWeights

from ..config.model_config import (
    CompressedAttentionConfig,
    ExpertsConfig,
    HyperConnectionsConfig,
    ModelConfig,
)
from ..distributed.layout import Shard
from ..layers.compressed_attention import CompressedAttention, Compressor
from ..layers.decoder import Decoder, DecoderLayer
from ..layers.mlp import DenseMlp, ExpertMlp
from ..layers.mtp import HyperConnectedMtpInput
from ..layers.residual import HyperConnection
from ..weights.formats import PackedFp4, Piece
from ..weights.table import WeightTable
from . import blocks
from .blocks import key_heads, projection


def _float32(table: WeightTable, name: str, *shape: int) -> Tensor:
    return table.tensor(Piece(name, shape), dtype=torch.float32)


def _connection(
    config: ModelConfig, table: WeightTable, name: str, norm: str, only_reads: bool = False
) -> HyperConnection:
    mhc = cast(HyperConnectionsConfig, config.hyper_connections)
    gates = HC_COPIES if only_reads else HC_COPIES * (2 + HC_COPIES)
    weights = HyperConnectionWeights(
        projection=_float32(table, f"{name}_fn", gates, HC_COPIES * config.hidden_size),
        bias=_float32(table, f"{name}_base", gates),
        scales=_float32(table, f"{name}_scale", 1 if only_reads else 3),
        norm=table.vector(f"{norm}.weight", config.hidden_size),
        norm_eps=config.norm_eps,
        eps=mhc.eps,
        iterations=mhc.iterations,
    )
    return HyperConnection(weights)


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


def _experts(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> ExpertMlp:
    experts = cast(ExpertsConfig, config.experts)
    count = experts.count
    hidden = config.hidden_size
    own, columns = blocks.routed_share(table, count)

    def pieces(shard: Shard, name: str) -> blocks.ExpertPieces:
        names = [f"{prefix}.{name}.{part}" for part in ("w1", "w3", "w2")]
        return blocks.expert_pieces(shard, names, hidden, experts.width, range(experts.width))

    routed = [pieces(columns, f"experts.{index}") for index in range(count)]
    shared = pieces(table.shard, "shared_experts")
    format = PackedFp4() if experts.fp4 else None
    others = [index for index in range(count) if index not in own]
    blocks.leave_out_others(table, routed, others, format)
    activation = Activation(limit=experts.gate_limit)
    is_hashed = layer in experts.hash_layers
    by_token = Piece(f"{prefix}.gate.tid2eid", (config.vocab_size, experts.routing.top_k))
    return ExpertMlp(
        router=table.tensor(Piece(f"{prefix}.gate.weight", (count, hidden))),
        routing=experts.routing,
        hash_table=table.tensor(by_token, dtype=torch.int32) if is_hashed else None,
        choice_bias=None if is_hashed else _float32(table, f"{prefix}.gate.bias", count),
        experts=blocks.expert_stack(table, routed, own, activation, format),
        shared=DenseMlp(
            gate_up=table.matrix(*shared.gate_up),
            down=table.matrix(*shared.down),
            activation=activation,
        ),
        is_dispatched=table.expert_shard is not None,
    )


def _layer(config: ModelConfig, table: WeightTable, prefix: str, index: int) -> DecoderLayer:
    return DecoderLayer(
        attention_input=_connection(config, table, f"{prefix}.hc_attn", f"{prefix}.attn_norm"),
        attention=_attention(config, table, f"{prefix}.attn", index),
        mlp_input=_connection(config, table, f"{prefix}.hc_ffn", f"{prefix}.ffn_norm"),
        mlp=_experts(config, table, f"{prefix}.ffn", index),
    )


def build(config: ModelConfig, table: WeightTable) -> Decoder:
    vocab = config.vocab_size
    hidden = config.hidden_size
    layers = tuple(_layer(config, table, f"layers.{at}", at) for at in range(config.layers))
    columns = table.shard.of(hidden, "hidden columns")
    head_input = _connection(config, table, "hc_head", "norm", only_reads=True)
    return Decoder(
        embedding=table.tensor(Piece("embed.weight", (vocab, hidden), columns=columns)),
        layers=layers,
        head_input=head_input,
        head=table.tensor(projection(table, "head", vocab, hidden)),
    )


def build_mtp(config: ModelConfig, table: WeightTable, served: Decoder) -> Decoder:
    """A layer with a window alone, and with the served model's embedding and head."""
    shape = cast(CompressedAttentionConfig, config.attention)
    shape = replace(shape, ratios=(*shape.ratios, 0), indexed=(*shape.indexed, False))
    hidden = config.hidden_size
    mtp_input = HyperConnectedMtpInput(
        embedding_norm=table.vector("mtp.0.enorm.weight", hidden),
        hidden_norm=table.vector("mtp.0.hnorm.weight", hidden),
        embedding_projection=table.matrix(projection(table, "mtp.0.e_proj", hidden, hidden)),
        projection=table.matrix(projection(table, "mtp.0.h_proj", hidden, hidden)),
        norm_eps=config.norm_eps,
    )
    layer = _layer(replace(config, attention=shape), table, "mtp.0", config.layers)
    head_input = _connection(config, table, "mtp.0.hc_head", "mtp.0.norm", only_reads=True)
    return replace(served, mtp_input=mtp_input, layers=(layer,), head_input=head_input)
