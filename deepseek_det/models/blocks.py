"""Lays out the weights of the blocks that several families share, under their published names."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from deepseek_det_kernels.formats import SWIGLU, Activation
from deepseek_det_kernels.weight_formats import Weight

from ..config.model_config import ExpertsConfig, GroupedAttentionConfig, ModelConfig
from ..distributed.layout import Shard
from ..layers.attention import GroupedAttention
from ..layers.decoder import Attention, Decoder, DecoderLayer, Mlp
from ..layers.mlp import DenseMlp, ExpertMlp, ExpertStack
from ..layers.residual import PreNorm
from ..weights.formats import Piece, WeightFormat
from ..weights.table import Matrices, WeightTable

# A builder's last arguments are the block's prefix and its layer's index.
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


def expert_pieces(
    shard: Shard, names: Sequence[str], hidden: int, whole_width: int, columns: range
) -> ExpertPieces:
    """An expert that is some columns of an MLP. `names` are the MLP's gate, up and down."""
    gate, up, down = (f"{name}.weight" for name in names)
    rows = shard.of(len(columns), "columns of an expert", start=columns.start)
    outputs = shard.of(hidden, f"rows of {names[2]}")
    return ExpertPieces(
        gate_up=[Piece(name, (whole_width, hidden), rows) for name in (gate, up)],
        down=[Piece(down, (hidden, whole_width), outputs, columns)],
    )


def routed_share(table: WeightTable, count: int) -> tuple[range, Shard]:
    """The routed experts that this rank holds, and its share of their columns."""
    owners, columns = table.expert_shard or (Shard(), table.shard)
    return owners.of(count, "routed experts"), columns


def expert_stack(
    table: WeightTable,
    experts: Sequence[ExpertPieces],
    held: range,
    activation: Activation = SWIGLU,
    format: WeightFormat | None = None,
) -> ExpertStack:
    """A stack of the experts that are `held`, by default in the format that all of them allow."""

    def stack(matrices: Matrices) -> Weight:
        return table.stack(matrices[held.start : held.stop], format or table.format_of(matrices))

    gate_up, down = zip(*experts, strict=True)
    return ExpertStack(gate_up=stack(gate_up), down=stack(down), activation=activation)


def leave_out_others(
    table: WeightTable,
    experts: Sequence[ExpertPieces],
    others: Sequence[int],
    format: WeightFormat | None = None,
) -> None:
    for matrices in zip(*experts, strict=True):
        table.leave_out([matrices[index] for index in others], format or table.format_of(matrices))


def _expert_mlp(experts: ExpertsConfig, hidden: int, table: WeightTable, prefix: str) -> ExpertMlp:
    def pieces(shard: Shard, name: str, whole_width: int, start: int) -> ExpertPieces:
        names = [f"{prefix}.{name}.{part}_proj" for part in ("gate", "up", "down")]
        return expert_pieces(shard, names, hidden, whole_width, range(start, start + width))

    count = experts.count
    width = experts.width
    own, columns = routed_share(table, count)
    shared_width = experts.routing.shared * width
    every = [pieces(columns, f"experts.{index}", width, 0) for index in range(count)]
    holds_all = len(own) == count  # and then the shared parts too, in the same stack
    for start in range(0, shared_width, width):
        shard = columns if holds_all else table.shard
        every.append(pieces(shard, "shared_experts", shared_width, start))
    parts = range(count, len(every))
    leave_out_others(table, every, [index for index in range(count) if index not in own])
    bias = Piece(f"{prefix}.gate.e_score_correction_bias", (count,))
    return ExpertMlp(
        router=table.tensor(Piece(f"{prefix}.gate.weight", (count, hidden))),
        choice_bias=table.tensor(bias, dtype=torch.float32) if experts.choice_bias else None,
        routing=experts.routing,
        experts=expert_stack(table, every, range(len(every)) if holds_all else own),
        is_dispatched=table.expert_shard is not None,
        shared_parts=expert_stack(table, every, parts) if parts and not holds_all else None,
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


def pre_norm(config: ModelConfig, table: WeightTable, name: str) -> PreNorm:
    return PreNorm(table.vector(f"{name}.weight", config.hidden_size), config.norm_eps)


def decoder_layer(
    config: ModelConfig,
    table: WeightTable,
    attention: AttentionBuilder,
    feed_forward: MlpBuilder,
    index: int,
) -> DecoderLayer:
    prefix = f"model.layers.{index}"
    return DecoderLayer(
        attention_input=pre_norm(config, table, f"{prefix}.input_layernorm"),
        attention=attention(config, table, f"{prefix}.self_attn", index),
        mlp_input=pre_norm(config, table, f"{prefix}.post_attention_layernorm"),
        mlp=feed_forward(config, table, f"{prefix}.mlp", index),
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
        head_input=pre_norm(config, table, "model.norm"),
        head=head,
    )
