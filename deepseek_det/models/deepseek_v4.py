"""DeepSeek-V4 and V4.1, under DeepSeek's own tensor names."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from deepseek_det_kernels.compressed_format import Pooling, Selection
from deepseek_det_kernels.formats import HC_COPIES, Activation, HyperConnectionWeights
from deepseek_det_kernels.weight_formats import map_tensors

from ..config.model_config import (
    CompressedAttentionConfig,
    DsparkConfig,
    ExpertsConfig,
    HyperConnectionsConfig,
    ModelConfig,
)
from ..distributed.layout import Shard
from ..layers.compressed_attention import CompressedAttention, Compressor
from ..layers.decoder import Decoder, DecoderLayer
from ..layers.dspark import DsparkDecoder
from ..layers.key_formats import KeyFormats
from ..layers.mlp import DenseMlp, ExpertMlp
from ..layers.mtp import HyperConnectedMtpInput
from ..layers.residual import HyperConnection
from ..weights.formats import PackedFp4, Piece
from ..weights.table import WeightTable
from . import blocks
from .blocks import key_heads, projection
from .engram import build_engram


def _float32(table: WeightTable, name: str, *shape: int) -> Tensor:
    return table.tensor(Piece(name, shape), dtype=torch.float32)


def _connection(
    config: ModelConfig, table: WeightTable, name: str, norm: str | None, is_head: bool = False
) -> HyperConnection:
    """A head's connection only reads the copies, and in V4.1 it has no gates of its own."""
    mhc = cast(HyperConnectionsConfig, config.hyper_connections)
    hidden = config.hidden_size
    gates = HC_COPIES if is_head else HC_COPIES * (2 + HC_COPIES)
    has_gates = not (is_head and mhc.hands_on)
    weights = HyperConnectionWeights(
        projection=_float32(table, f"{name}_fn", gates, HC_COPIES * hidden) if has_gates else None,
        bias=_float32(table, f"{name}_base", gates) if has_gates else None,
        scales=_float32(table, f"{name}_scale", 1 if is_head else 3) if has_gates else None,
        norm=table.vector(f"{norm}.weight", hidden) if norm else None,
        norm_eps=config.norm_eps,
        eps=mhc.eps,
        iterations=mhc.iterations,
        hands_on=mhc.hands_on,
    )
    return HyperConnection(weights)


def _compressor(
    config: ModelConfig, table: WeightTable, prefix: str, layer: int
) -> tuple[Compressor | None, list[Piece]]:
    """The layer's compressor if it makes entries, and the matrices that give its inputs."""
    shape = cast(CompressedAttentionConfig, config.attention)
    ratio = shape.ratios[layer]
    if not ratio or (shape.sharing and layer not in shape.sharing.makers):
        return None, []
    overlaps = shape.indexed[layer] and not shape.is_v41
    pieces: list[Piece] = []

    def pooling(name: str, dim: int) -> Pooling:
        width = dim * (1 + overlaps)
        for part in ("wkv", "wgate") if ratio > 1 or not shape.is_v41 else ("wkv",):
            pieces.append(Piece(f"{name}.{part}.weight", (width, config.hidden_size)))
        bias = None if shape.is_v41 else _float32(table, f"{name}.ape", ratio, width)
        return Pooling(bias, table.vector(f"{name}.norm.weight", dim))

    keys = pooling(f"{prefix}.compressor", shape.head_dim)
    dim = shape.index_head_dim
    if shape.is_v41:
        weight = table.tensor(Piece(f"{prefix}.indexer.wk.weight", (dim, shape.head_dim)))
        norm = table.vector(f"{prefix}.indexer.k_norm.weight", dim)
        return Compressor(keys=keys, index_projection=weight, index_norm=norm), pieces
    index = pooling(f"{prefix}.indexer.compressor", dim) if overlaps else None
    return Compressor(keys=keys, indexer=index), pieces


def _selection(shape: CompressedAttentionConfig, layer: int) -> Selection | None:
    sharing = shape.sharing
    if not shape.indexed[layer]:
        return None
    if sharing is None or sharing.candidate_layer is None or layer < sharing.candidate_layer:
        return Selection(shape.index_top_k)
    picked = sharing.candidate_blocks if layer == sharing.candidate_layer else 0
    return Selection(shape.index_top_k, sharing.candidate_block_size, picked)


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
    compressor, side = _compressor(config, table, prefix, layer)
    if shape.indexed[layer]:
        index_width = shape.index_heads * shape.index_head_dim
        q_up.append(Piece(f"{prefix}.indexer.wq_b.weight", (index_width, rank)))
        side.append(Piece(f"{prefix}.indexer.weights_proj.weight", (shape.index_heads, hidden)))
    q_down = Piece(f"{prefix}.wq_a.weight", (rank, hidden))
    key = Piece(f"{prefix}.wkv.weight", (shape.head_dim, hidden))
    low_rank = shape.output_groups * shape.output_rank
    by_group = projection(table, f"{prefix}.wo_a", low_rank, q_width // shape.output_groups)
    # A piece for each group, so that no block of scales lies in two.
    size = len(by_group.ranges[0]) // len(groups)
    own_rows = [by_group.ranges[0][at * size : (at + 1) * size] for at in range(len(groups))]
    pieces = [by_group._replace(rows=rows) for rows in own_rows]
    group_output = table.matrix(*pieces, quantizes_inputs=False)
    sinks = Piece(f"{prefix}.attn_sink", (shape.heads,), heads)
    return CompressedAttention(
        shape=shape,
        formats=KeyFormats.of(shape),
        ratio=shape.ratios[layer],
        down=table.matrix(q_down, key),
        q_norm=table.vector(f"{prefix}.q_norm.weight", rank),
        q_up=table.matrix(*q_up),
        key_norm=table.vector(f"{prefix}.kv_norm.weight", shape.head_dim),
        sinks=table.tensor(sinks, dtype=torch.float32),
        compressor_projection=table.tensor(*side) if side else None,
        compressor=compressor,
        selection=_selection(shape, layer),
        head_groups=groups,
        group_output=map_tensors(group_output, lambda x: x.unflatten(0, (len(groups), -1))),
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
    has_engram = config.engram and index in config.engram.layers
    return DecoderLayer(
        engram=build_engram(config, table, f"{prefix}.engram", index) if has_engram else None,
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
    head_input = _connection(config, table, "hc_head", "norm", is_head=True)
    return Decoder(
        embedding=table.tensor(Piece("embed.weight", (vocab, hidden), columns=columns)),
        layers=layers,
        head_input=head_input,
        head=table.tensor(projection(table, "head", vocab, hidden)),
    )


def _with_window_layers(config: ModelConfig, count: int) -> ModelConfig:
    """The config with a drafter's layers after the served ones. They have a window alone."""
    shape = cast(CompressedAttentionConfig, config.attention)
    ratios = shape.ratios + (0,) * count
    shape = replace(shape, ratios=ratios, indexed=shape.indexed + (False,) * count)
    return replace(config, attention=shape, engram=None)


def build_mtp(config: ModelConfig, table: WeightTable, served: Decoder) -> Decoder:
    """The MTP layer, which uses the served model's embedding and head."""
    hidden = config.hidden_size
    mtp_input = HyperConnectedMtpInput(
        embedding_norm=table.vector("mtp.0.enorm.weight", hidden),
        hidden_norm=table.vector("mtp.0.hnorm.weight", hidden),
        embedding_projection=table.matrix(projection(table, "mtp.0.e_proj", hidden, hidden)),
        projection=table.matrix(projection(table, "mtp.0.h_proj", hidden, hidden)),
        norm_eps=config.norm_eps,
    )
    layer = _layer(_with_window_layers(config, 1), table, "mtp.0", config.layers)
    head_input = _connection(config, table, "mtp.0.hc_head", "mtp.0.norm", is_head=True)
    return replace(served, mtp_input=mtp_input, layers=(layer,), head_input=head_input)


def build_dspark(config: ModelConfig, table: WeightTable, served: Decoder) -> DsparkDecoder:
    """DSpark's layers, which use the served model's embedding and head."""
    dspark = cast(DsparkConfig, config.dspark)
    experts = cast(ExpertsConfig, config.experts)
    vocab = config.vocab_size
    hidden = config.hidden_size
    rank = dspark.markov_rank
    routing = replace(experts.routing, top_k=dspark.experts_per_token)
    experts = replace(experts, count=dspark.experts, routing=routing)
    own = replace(_with_window_layers(config, dspark.layers), experts=experts)
    layers = []
    for stage in range(dspark.layers):
        layer = _layer(own, table, f"mtp.{stage}", config.layers + stage)
        attention = replace(cast(CompressedAttention, layer.attention), is_draft_block=True)
        layers.append(replace(layer, attention=attention))
    last = f"mtp.{dspark.layers - 1}"
    context = projection(table, "mtp.0.main_proj", hidden, hidden * len(dspark.taps))
    # V4.1 names the Markov head's two matrices differently.
    is_v41 = cast(HyperConnectionsConfig, config.hyper_connections).hands_on
    embed, head = ("embed", "head") if is_v41 else ("markov_w1", "markov_w2")
    return DsparkDecoder(
        embedding=served.embedding,
        layers=tuple(layers),
        head_input=_connection(config, table, f"{last}.hc_head", norm=None, is_head=True),
        head=served.head,
        context_projection=table.matrix(context),
        context_norm=table.vector("mtp.0.main_norm.weight", hidden),
        norm=table.vector(f"{last}.norm.weight", hidden),
        norm_eps=config.norm_eps,
        markov_embedding=table.tensor(Piece(f"{last}.markov_head.{embed}.weight", (vocab, rank))),
        markov_head=table.tensor(projection(table, f"{last}.markov_head.{head}", vocab, rank)),
        confidence_head=table.tensor(
            Piece(f"{last}.confidence_head.proj.weight", (1, hidden + rank))
        ),
    )
