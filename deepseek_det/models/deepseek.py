"""DeepSeek V2 and V3."""

from deepseek_det_kernels.formats import Routing

from ..layers.attention import LatentAttention
from ..layers.decoder import Decoder
from . import blocks
from .config import AttentionConfig, ExpertsConfig, ModelConfig, model_config
from .fields import Fields
from .rope import read_rope, rope_section, yarn_magnitude
from .weights import Piece, WeightTable


def _read_attention(config: Fields) -> AttentionConfig:
    for key in ("attention_bias", "mlp_bias"):
        if config.flag(key):
            raise config.refuse(key, "DeepSeek models with biases are not supported")
    nope_dim, rope_dim = config.integer("qk_nope_head_dim"), config.integer("qk_rope_head_dim")
    scale = (nope_dim + rope_dim) ** -0.5
    kind, rope = rope_section(config)
    if kind != "default" and (weight := rope.number("mscale_all_dim", 0, allow_zero=True)):
        scale *= yarn_magnitude(rope.number("factor"), weight) ** 2
    return AttentionConfig(
        config.integer("num_attention_heads"), 1, rope_dim, config.integer("kv_lora_rank"), scale,
        nope_dim, config.integer("v_head_dim"), config.integer("q_lora_rank", 0, least=0),
    )  # fmt: skip


def _read_experts(config: Fields, is_v3: bool) -> ExpertsConfig | None:
    first, period = config.integer("first_k_dense_replace", 0, least=0), config.integer("moe_layer_freq", 1)
    layers = tuple(layer for layer in range(first, config.integer("num_hidden_layers")) if layer % period == 0)
    if "n_routed_experts" not in config or not layers:
        return None
    count, top_k = config.integer("n_routed_experts"), config.integer("num_experts_per_tok")
    method = config.choice(
        "topk_method", ("greedy", "group_limited_greedy", "noaux_tc"), "noaux_tc" if is_v3 else "greedy"
    )
    scoring = config.choice("scoring_func", ("softmax", "sigmoid"), "sigmoid" if is_v3 else "softmax")
    groups, kept = (1, 1) if method == "greedy" else (config.integer("n_group", 1), config.integer("topk_group", 1))
    scored_by_two = method == "noaux_tc"
    if count % groups or count // groups < 1 + scored_by_two:
        raise config.refuse("n_group", f"the {count} experts do not make that many equal groups")
    if kept > groups or top_k > kept * count // groups:
        raise config.refuse("num_experts_per_tok", f"{kept} of {groups} groups of the {count} experts cannot give that")
    normalize = config.flag("norm_topk_prob", is_v3) and top_k > 1
    scale = 1.0 if normalize and not is_v3 else config.number("routed_scaling_factor", 1)
    routing = Routing(
        top_k, "sigmoid" if scoring == "sigmoid" else "softmax", groups, kept, 2 if scored_by_two else 1, normalize,
        scale, config.integer("n_shared_experts", 0, least=0),
    )  # fmt: skip
    return ExpertsConfig(count, config.integer("moe_intermediate_size"), routing, layers, method == "noaux_tc")


def read(config: Fields, architecture: str) -> ModelConfig:
    is_v3, attention = architecture == "DeepseekV3ForCausalLM", _read_attention(config)
    rope = read_rope(config, attention.key_dim, interleaved=not is_v3 or config.flag("rope_interleave", True))
    return model_config(config, architecture, attention, rope, _read_experts(config, is_v3))


def _latent_attention(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> LatentAttention:
    shape, hidden, rank = config.attention, config.hidden_size, config.attention.value_dim
    heads = len(table.shard.of(shape.heads, "attention heads"))
    q_width, kv_width = (
        shape.heads * (shape.nope_dim + shape.key_dim),
        shape.heads * (shape.nope_dim + shape.expanded_value_dim),
    )
    q_norm = q_up = None
    if shape.q_rank:
        q_down = Piece(f"{prefix}.q_a_proj.weight", (shape.q_rank, hidden))
        q_norm = table.vector(f"{prefix}.q_a_layernorm.weight", shape.q_rank)
        q_up = table.matrix(blocks.projection(table, f"{prefix}.q_b_proj", q_width, shape.q_rank))
    else:
        q_down = blocks.projection(table, f"{prefix}.q_proj", q_width, hidden)
    return LatentAttention(
        down=table.matrix(q_down, Piece(f"{prefix}.kv_a_proj_with_mqa.weight", (rank + shape.key_dim, hidden))),
        q_norm=q_norm,
        q_up=q_up,
        kv_norm=table.vector(f"{prefix}.kv_a_layernorm.weight", rank),
        kv_up=table.tensor(blocks.projection(table, f"{prefix}.kv_b_proj", kv_width, rank)).unflatten(0, (heads, -1)),
        output=table.matrix(
            blocks.projection(table, f"{prefix}.o_proj", hidden, shape.heads * shape.expanded_value_dim)
        ),
        nope_dim=shape.nope_dim,
        rope_dim=shape.key_dim,
        scale=shape.scale,
    )


def build(config: ModelConfig, table: WeightTable) -> Decoder:
    return blocks.decoder(config, table, _latent_attention, blocks.mlp)
