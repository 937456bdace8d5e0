"""From a config's `architectures` to the file that knows the family."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from ..config.fields import Fields
from ..config.files import read_json
from ..config.model_config import ModelConfig
from ..config.rope import with_overrides
from ..errors import StartupError
from ..layers.decoder import Decoder
from ..weights.table import WeightTable
from . import deepseek, gpt_oss, llama, qwen
from .keys import StopIds

FAMILIES: dict[str, ModuleType] = {
    "DeepseekV2ForCausalLM": deepseek,
    "DeepseekV3ForCausalLM": deepseek,
    "DeepseekV32ForCausalLM": deepseek,
    "Glm4MoeLiteForCausalLM": deepseek,
    "GlmMoeDsaForCausalLM": deepseek,
    "GptOssForCausalLM": gpt_oss,
    "LlamaForCausalLM": llama,
    "Qwen2ForCausalLM": qwen,
    "Qwen3ForCausalLM": qwen,
    "Qwen3MoeForCausalLM": qwen,
}


def parse_config(values: Mapping[str, Any]) -> ModelConfig:
    config = Fields(values)
    names = values.get("architectures")
    if not (isinstance(names, list) and names and isinstance(names[0], str)):
        raise config.refuse("architectures", "it must list the model's class")
    if names[0] not in FAMILIES:
        raise StartupError(f"unknown architecture {names[0]}; supported: {', '.join(FAMILIES)}")
    return FAMILIES[names[0]].read(config, names[0])


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    config = parse_config(with_overrides(read_json(folder / "config.json"), overrides or {}))
    name = "generation_config.json"
    more_stops = (
        Fields(read_json(folder / name, optional=True), f"{name}: ").read(StopIds).eos_token_id
    )
    return replace(config, eos_token_ids=tuple(sorted({*config.eos_token_ids, *more_stops})))


def build_decoder(config: ModelConfig, table: WeightTable) -> Decoder:
    return FAMILIES[config.architecture].build(config, table)
