"""DeepSeek's full sizes, and the tensors that their checkpoints list.

Nothing here comes from the loader.
"""

from deepseek_det.models.synthetic import CONFIGS

_HEADS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def _full_size(name, **sizes):
    rope = CONFIGS[name]["rope_scaling"] | {"original_max_position_embeddings": 4096}
    return (
        CONFIGS[name] | _HEADS | {"rope_scaling": rope, "max_position_embeddings": 163840} | sizes
    )


V2_LITE = _full_size(
    "v2-lite",
    vocab_size=102400,
    hidden_size=2048,
    intermediate_size=10944,
    num_hidden_layers=27,
    num_attention_heads=16,
    moe_intermediate_size=1408,
    n_routed_experts=64,
    num_experts_per_tok=6,
)
V3 = _full_size(
    "v3-fp8",
    vocab_size=129280,
    hidden_size=7168,
    intermediate_size=18432,
    num_hidden_layers=61,
    num_attention_heads=128,
    moe_intermediate_size=2048,
    n_routed_experts=256,
    num_experts_per_tok=8,
    n_group=8,
    topk_group=4,
    q_lora_rank=1536,
    first_k_dense_replace=3,
    num_nextn_predict_layers=1,
)


def _layer(config, index):
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    q_rank = config["q_lora_rank"]
    plain = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.kv_a_layernorm": (512,),
    }
    matrices = {
        "self_attn.kv_a_proj_with_mqa": (576, hidden),
        "self_attn.kv_b_proj": (256 * heads, 512),
        "self_attn.o_proj": (hidden, 128 * heads),
    }
    if q_rank:
        plain["self_attn.q_a_layernorm"] = (q_rank,)
        matrices |= {
            "self_attn.q_a_proj": (q_rank, hidden),
            "self_attn.q_b_proj": (192 * heads, q_rank),
        }
    else:
        matrices["self_attn.q_proj"] = (192 * heads, hidden)
    mlps = {"mlp": config["intermediate_size"]}
    if index >= config["first_k_dense_replace"]:
        experts = config["n_routed_experts"]
        width = config["moe_intermediate_size"]
        mlps = {f"mlp.experts.{expert}": width for expert in range(experts)}
        mlps["mlp.shared_experts"] = config["n_shared_experts"] * width
        plain["mlp.gate"] = (experts, hidden)
        if config["topk_method"] == "noaux_tc":
            yield "mlp.gate.e_score_correction_bias", (experts,), "F32"
    for name, width in mlps.items():
        matrices |= {f"{name}.gate_proj": (width, hidden), f"{name}.up_proj": (width, hidden)}
        matrices[f"{name}.down_proj"] = (hidden, width)
    if index == config["num_hidden_layers"]:  # multi-token prediction
        plain |= dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (hidden,)) | {
            "eh_proj": (hidden, 2 * hidden)
        }
        plain |= dict.fromkeys(["embed_tokens", "shared_head.head"], (config["vocab_size"], hidden))
    for name, shape in plain.items():
        yield f"{name}.weight", shape, "BF16"
    for name, (rows, columns) in matrices.items():
        yield (
            f"{name}.weight",
            (rows, columns),
            "F8_E4M3" if "quantization_config" in config else "BF16",
        )
        if "quantization_config" in config:
            yield f"{name}.weight_scale_inv", ((rows + 127) // 128, (columns + 127) // 128), "F32"


def listing(config):
    """{name: (shape, safetensors type)}"""
    table = (config["vocab_size"], config["hidden_size"]), "BF16"
    tensors = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    tensors["model.norm.weight"] = (config["hidden_size"],), "BF16"
    for index in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        tensors |= {
            f"model.layers.{index}.{name}": (shape, kind)
            for name, shape, kind in _layer(config, index)
        }
    return tensors
