"""Lays out the weights of the blocks that several families share, under their published names."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from deepseek_det_kernels.formats import Weight

from ..config.model_config import ExpertsConfig, GroupedAttentionConfig, ModelConfig
from ..distributed.layout import Shard
from ..layers.attention import GroupedAttention
from ..layers.decoder import Attention, Decoder, DecoderLayer, Mlp
from ..layers.mlp import DenseMlp, DispatchedExpertMlp, ExpertMlp
from ..weights.table import Piece, WeightTable

# Each takes the block's prefix and its layer's index too.
AttentionBuilder = Callable[[ModelConfig, WeightTable, str, int], Attention]
MlpBuilder = Callable[[ModelConfig, WeightTable, str, int], Mlp]


def projection(table: WeightTable, name: str, width: int, depth: int) -> Piece:
    """This rank's output columns of a linear layer."""
    return Piece(f"{name}.weight", (width, depth), table.shard.of(width, f"rows of {name}"))


def biases(table: WeightTable, present: bool, *weights: Piece) -> Tensor | None:
    pieces = [
        Piece(piece.name.removesuffix("weight") + "bias", piece.shape[:1], piece.rows)
        for piece in weights
    ]
    return table.tensor(*pieces) if present else None


def key_heads(shard: Shard, kv_heads: int, unit: int = 1) -> range:
    """This rank's key heads. With more ranks than heads, neighbours each keep a copy of one."""
    if shard.size % kv_heads == 0:
        shard = Shard(shard.rank * kv_heads // shard.size, kv_heads)
    return shard.of(kv_heads, "key heads", unit)


def grouped_attention(
    config: ModelConfig, table: WeightTable, prefix: str, layer: int
) -> GroupedAttention:
    shape = cast(GroupedAttentionConfig, config.attention)
    hidden = config.hidden_size
    dim = shape.head_dim
    heads = table.shard.of(shape.heads, "attention heads")
    kv_rows = key_heads(table.shard, shape.kv_heads, dim)
    qkv = [
        projection(table, f"{prefix}.q_proj", shape.heads * dim, hidden),
        Piece(f"{prefix}.k_proj.weight", (shape.kv_heads * dim, hidden), kv_rows),
        Piece(f"{prefix}.v_proj.weight", (shape.kv_heads * dim, hidden), kv_rows),
    ]
    output = projection(table, f"{prefix}.o_proj", hidden, shape.heads * dim)
    sinks = Piece(f"{prefix}.sinks", (shape.heads,), heads)
    return GroupedAttention(
        qkv=table.matrix(*qkv),
        output=table.matrix(output),
        heads=len(heads),
        kv_heads=len(kv_rows) // dim,
        head_dim=dim,
        scale=shape.scale,
        qkv_bias=biases(table, shape.qkv_bias, *qkv),
        output_bias=biases(table, shape.output_bias, output),
        q_norm=table.vector(f"{prefix}.q_norm.weight", dim) if shape.qk_norm else None,
        k_norm=table.vector(f"{prefix}.k_norm.weight", dim) if shape.qk_norm else None,
        norm_eps=config.norm_eps,
        window=shape.windows[layer] if shape.windows else 0,
        sinks=table.tensor(sinks) if shape.sinks else None,
    )


class ExpertPieces(NamedTuple):
    gate_up: list[Piece]
    down: list[Piece]


def _expert(shard: Shard, name: str, hidden: int, whole_width: int, columns: range) -> ExpertPieces:
    """The expert is those columns of the MLP called `name`."""
    rows = shard.of(len(columns), "columns of an expert", start=columns.start)
    gate = Piece(f"{name}.gate_proj.weight", (whole_width, hidden), rows)
    up = Piece(f"{name}.up_proj.weight", (whole_width, hidden), rows)
    outputs = shard.of(hidden, f"rows of {name}.down_proj")
    down = Piece(f"{name}.down_proj.weight", (hidden, whole_width), outputs, columns)
    return ExpertPieces([gate, up], [down])


def split_stack(
    table: WeightTable, routed: list[list[Piece]], shared: list[list[Piece]], own: range
) -> tuple[Weight, Weight | None]:
    """This rank's routed matrices and the shared ones, in the type that one stack would have."""
    fp8 = table.all_stay_fp8(piece for pieces in routed + shared for piece in pieces)
    others = routed[: own.start] + routed[own.stop :]
    table.leave_out([piece for pieces in others for piece in pieces], fp8)
    kept = table.stack(routed[own.start : own.stop], fp8)
    return kept, table.stack(shared, fp8) if shared else None


def _expert_mlp(experts: ExpertsConfig, hidden: int, table: WeightTable, prefix: str) -> ExpertMlp:
    width = experts.width
    shard = table.expert_shard.columns if table.expert_shard else table.shard
    routed = [
        _expert(shard, f"{prefix}.experts.{index}", hidden, width, range(width))
        for index in range(experts.count)
    ]
    shared_width = experts.routing.shared * width
    shared_name = f"{prefix}.shared_experts"
    shared = [
        _expert(table.shard, shared_name, hidden, shared_width, range(start, start + width))
        for start in range(0, shared_width, width)
    ]
    bias = Piece(f"{prefix}.gate.e_score_correction_bias", (experts.count,))
    router = table.tensor(Piece(f"{prefix}.gate.weight", (experts.count, hidden)))
    choice_bias = table.tensor(bias, dtype=torch.float32) if experts.choice_bias else None
    if table.expert_shard is None:
        return ExpertMlp(
            router=router,
            choice_bias=choice_bias,
            routing=experts.routing,
            gate_up=table.stack([expert.gate_up for expert in routed + shared]),
            down=table.stack([expert.down for expert in routed + shared]),
        )
    own = table.expert_shard.experts.of(experts.count, "routed experts")
    gate_up, shared_gate_up = split_stack(
        table, [expert.gate_up for expert in routed], [part.gate_up for part in shared], own
    )
    down, shared_down = split_stack(
        table, [expert.down for expert in routed], [part.down for part in shared], own
    )
    return DispatchedExpertMlp(
        router=router,
        choice_bias=choice_bias,
        routing=experts.routing,
        gate_up=gate_up,
        down=down,
        shared_gate_up=shared_gate_up,
        shared_down=shared_down,
    )


def mlp(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> Mlp:
    hidden = config.hidden_size
    width = config.mlp_width
    if config.experts and layer in config.experts.layers:
        return _expert_mlp(config.experts, hidden, table, prefix)
    gate = projection(table, f"{prefix}.gate_proj", width, hidden)
    up = projection(table, f"{prefix}.up_proj", width, hidden)
    down = projection(table, f"{prefix}.down_proj", hidden, width)
    return DenseMlp(
        gate_up=table.matrix(gate, up),
        down=table.matrix(down),
        gate_up_bias=biases(table, config.mlp_bias, gate, up),
        down_bias=biases(table, config.mlp_bias, down),
    )


def decoder_layer(
    config: ModelConfig,
    table: WeightTable,
    attention: AttentionBuilder,
    feed_forward: MlpBuilder,
    index: int,
) -> DecoderLayer:
    prefix = f"model.layers.{index}"
    hidden = config.hidden_size
    return DecoderLayer(
        attention_norm=table.vector(f"{prefix}.input_layernorm.weight", hidden),
        attention=attention(config, table, f"{prefix}.self_attn", index),
        mlp_norm=table.vector(f"{prefix}.post_attention_layernorm.weight", hidden),
        mlp=feed_forward(config, table, f"{prefix}.mlp", index),
        norm_eps=config.norm_eps,
    )


def decoder(
    config: ModelConfig, table: WeightTable, attention: AttentionBuilder, feed_forward: MlpBuilder
) -> Decoder:
    vocab = config.vocab_size
    hidden = config.hidden_size
    layers = [
        decoder_layer(config, table, attention, feed_forward, index)
        for index in range(config.layers)
    ]
    columns = table.shard.of(hidden, "hidden columns")
    embedding = table.tensor(Piece("model.embed_tokens.weight", (vocab, hidden), columns=columns))
    if config.tied_embeddings and table.shard.size == 1:
        head = embedding
    else:
        name = "model.embed_tokens" if config.tied_embeddings else "lm_head"
        head = table.tensor(projection(table, name, vocab, hidden))
    return Decoder(
        embedding=embedding,
        layers=tuple(layers),
        norm=table.vector("model.norm.weight", hidden),
        head=head,
        norm_eps=config.norm_eps,
    )
