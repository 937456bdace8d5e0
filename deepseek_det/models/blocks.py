"""Lay out the weights of the blocks that several families share, under their published names."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..layers.attention import GroupedAttention
from ..layers.decoder import Attention, Block, Decoder, DecoderLayer
from ..layers.mlp import DenseMlp, ExpertMlp
from .config import ExpertsConfig, ModelConfig
from .weights import Piece, Shard, WeightTable


def projection(table: WeightTable, name: str, width: int, depth: int) -> Piece:
    """This rank's output columns of a linear layer."""
    return Piece(f"{name}.weight", (width, depth), table.shard.of(width, f"rows of {name}"))


def biases(table: WeightTable, present: bool, *weights: Piece) -> Tensor | None:
    pieces = [Piece(piece.name.removesuffix("weight") + "bias", piece.shape[:1], piece.rows) for piece in weights]
    return table.tensor(*pieces) if present else None


def key_heads(shard: Shard, kv_heads: int, unit: int = 1) -> range:
    """This rank's key heads. With more ranks than heads, neighbouring ranks each keep a copy of one."""
    if shard.size % kv_heads == 0:
        shard = Shard(shard.rank * kv_heads // shard.size, kv_heads)
    return shard.of(kv_heads, "key heads", unit)


def grouped_attention(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> GroupedAttention:
    shape, hidden, dim = config.attention, config.hidden_size, config.attention.key_dim
    heads, kv_rows = table.shard.of(shape.heads, "attention heads"), key_heads(table.shard, shape.kv_heads, dim)
    qkv = [projection(table, f"{prefix}.q_proj", shape.heads * dim, hidden)]
    qkv += [Piece(f"{prefix}.{name}_proj.weight", (shape.kv_heads * dim, hidden), kv_rows) for name in "kv"]
    output = projection(table, f"{prefix}.o_proj", hidden, shape.heads * dim)
    return GroupedAttention(
        qkv=table.matrix(*qkv),
        output=table.matrix(output),
        heads=len(heads),
        head_dim=dim,
        scale=shape.scale,
        qkv_bias=biases(table, shape.qkv_bias, *qkv),
        output_bias=biases(table, shape.output_bias, output),
        q_norm=table.vector(f"{prefix}.q_norm.weight", dim) if shape.qk_norm else None,
        k_norm=table.vector(f"{prefix}.k_norm.weight", dim) if shape.qk_norm else None,
        norm_eps=config.norm_eps,
        window=shape.windows[layer] if shape.windows else 0,
        sinks=table.tensor(Piece(f"{prefix}.sinks", (shape.heads,), heads)) if shape.sinks else None,
    )


def _expert_mlp(experts: ExpertsConfig, hidden: int, table: WeightTable, prefix: str) -> ExpertMlp:
    width, shared = experts.width, experts.routing.shared
    # (name, the width of that MLP, where this expert starts in it)
    sources = [(f"{prefix}.experts.{index}", width, 0) for index in range(experts.count)]
    sources += [(f"{prefix}.shared_experts", shared * width, part * width) for part in range(shared)]
    gate_up, down = [], []
    for name, whole, start in sources:
        rows = table.shard.of(width, "columns of an expert", start=start)
        gate_up.append([Piece(f"{name}.{half}_proj.weight", (whole, hidden), rows) for half in ("gate", "up")])
        down.append(
            [projection(table, f"{name}.down_proj", hidden, whole)._replace(columns=range(start, start + width))]
        )
    bias_name = f"{prefix}.gate.e_score_correction_bias"
    return ExpertMlp(
        router=table.tensor(Piece(f"{prefix}.gate.weight", (experts.count, hidden))),
        choice_bias=table.vector(bias_name, experts.count, torch.float32) if experts.choice_bias else None,
        routing=experts.routing,
        gate_up=table.stack(gate_up),
        down=table.stack(down),
    )


def mlp(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> Block:
    hidden, width = config.hidden_size, config.mlp_width
    if config.experts and layer in config.experts.layers:
        return _expert_mlp(config.experts, hidden, table, prefix)
    gate_up = [projection(table, f"{prefix}.{half}_proj", width, hidden) for half in ("gate", "up")]
    down = projection(table, f"{prefix}.down_proj", hidden, width)
    return DenseMlp(
        table.matrix(*gate_up), table.matrix(down),
        biases(table, config.mlp_bias, *gate_up), biases(table, config.mlp_bias, down),
    )  # fmt: skip


AttentionBuilder = Callable[[ModelConfig, WeightTable, str, int], Attention]
MlpBuilder = Callable[[ModelConfig, WeightTable, str, int], Block]


def decoder(config: ModelConfig, table: WeightTable, attention: AttentionBuilder, feed_forward: MlpBuilder) -> Decoder:
    vocab, hidden = config.vocab_size, config.hidden_size
    layers = []
    for index in range(config.layers):
        prefix = f"model.layers.{index}"
        layers.append(
            DecoderLayer(
                table.vector(f"{prefix}.input_layernorm.weight", hidden),
                attention(config, table, f"{prefix}.self_attn", index),
                table.vector(f"{prefix}.post_attention_layernorm.weight", hidden),
                feed_forward(config, table, f"{prefix}.mlp", index),
            )
        )
    columns = table.shard.of(hidden, "hidden columns")
    embedding = table.tensor(Piece("model.embed_tokens.weight", (vocab, hidden), columns=columns))
    if config.tied_embeddings and table.shard.size == 1:
        head = embedding
    else:
        head = table.tensor(
            projection(table, "model.embed_tokens" if config.tied_embeddings else "lm_head", vocab, hidden)
        )
    return Decoder(embedding, tuple(layers), table.vector("model.norm.weight", hidden), head, config.norm_eps)
