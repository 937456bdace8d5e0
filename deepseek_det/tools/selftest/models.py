"""Chooses the small models and the layouts that the self-test runs."""

import math
from typing import Any

from deepseek_det_kernels.weight_formats import FP8_BLOCK, MX_RUN

from ...distributed.layout import Layout
from ...models.synthetic import CONFIGS

# The keys of a config whose values some layout divides among the ranks.
SPLIT_KEYS = (
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "o_lora_rank",
    "vocab_size",
    "n_routed_experts",
    "num_local_experts",
    "num_experts",
    "dspark_n_routed_experts",
)
# In an FP8 model each rank gets whole blocks of these, so that activations travel in FP8.
BLOCK_KEYS = ("hidden_size", "moe_intermediate_size")


def one_of_each_family() -> list[str]:
    """Name each family's last model in the table, which is the quantized one where there is one."""
    return list({config["model_type"]: name for name, config in CONFIGS.items()}.values())


def widened(config: dict[str, Any], ranks: int, is_fp8: bool = False) -> dict[str, Any]:
    """Enlarge a small model's config until `ranks` divides all that a layout splits."""
    is_fp8 |= config.get("quantization_config", {}).get("quant_method") == "fp8"
    changes: dict[str, Any] = {
        key: FP8_BLOCK * ranks if is_fp8 and key in BLOCK_KEYS else math.lcm(config[key], ranks)
        for key in SPLIT_KEYS
        if key in config
    }
    if "engram_head_dim" in config:  # a rank reads whole runs of a row, with their scales
        changes["engram_head_dim"] = math.lcm(config["engram_head_dim"], MX_RUN * ranks)
    if "text_config" in config:
        changes["text_config"] = widened(config["text_config"], ranks, is_fp8)
    return config | changes


def layouts(ranks: int) -> list[Layout]:
    """List one rank alone, and then each kind of layout of `ranks`."""
    found = [Layout(), *(Layout(ranks, dp, ep) for dp in (1, ranks) for ep in (1, ranks))]
    if ranks % 2 == 0:
        found.append(Layout(ranks, dp=2, ep=2))
    return list(dict.fromkeys(found))
