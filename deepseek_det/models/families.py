"""From a config's `architectures` to the file that knows the family."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..config.fields import Fields
from ..config.files import read_json
from ..config.model_config import ModelConfig
from ..config.rope import with_overrides
from ..errors import StartupError
from ..layers.decoder import Decoder
from ..weights.deepseek_v4 import RandomV4Source, V4Files
from ..weights.sources import RandomSource, Source, open_checkpoint
from ..weights.table import WeightTable
from . import deepseek, deepseek_v4, gpt_oss, llama, qwen
from .deepseek_v4_keys import V41_REFUSAL
from .keys import StopIds

FAMILIES: dict[str, ModuleType] = {
    "DeepseekV2ForCausalLM": deepseek,
    "DeepseekV3ForCausalLM": deepseek,
    "DeepseekV32ForCausalLM": deepseek,
    "DeepseekV4ForCausalLM": deepseek_v4,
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
    if names[0].startswith("DeepseekV41"):
        raise config.refuse("architectures", V41_REFUSAL)
    if names[0] not in FAMILIES:
        raise StartupError(f"unknown architecture {names[0]}; supported: {', '.join(FAMILIES)}")
    return FAMILIES[names[0]].read(config, names[0])


def _refuse_modelopt(folder: Path) -> None:
    """NVIDIA's ModelOpt describes its formats in a file of their own, and not in config.json."""
    name = "hf_quant_config.json"
    section = Fields(read_json(folder / name, optional=True), f"{name}: ").section("quantization")
    if "quant_algo" in section:
        reason = "ModelOpt's formats, such as NVFP4, are not supported; use the makers' checkpoint"
        raise section.refuse("quant_algo", reason)


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    _refuse_modelopt(folder)
    config = parse_config(with_overrides(read_json(folder / "config.json"), overrides or {}))
    name = "generation_config.json"
    more_stops = (
        Fields(read_json(folder / name, optional=True), f"{name}: ").read(StopIds).eos_token_id
    )
    return replace(config, eos_token_ids=tuple(sorted({*config.eos_token_ids, *more_stops})))


def checkpoint_source(folder: Path, config: ModelConfig) -> Source:
    if FAMILIES[config.architecture] is deepseek_v4:
        return V4Files(folder, config)
    return open_checkpoint(folder, config)


def random_source(device: torch.device, config: ModelConfig) -> Source:
    if FAMILIES[config.architecture] is deepseek_v4:
        return RandomV4Source(device, config)
    return RandomSource(device, fp8=config.is_fp8)


def build_decoder(config: ModelConfig, table: WeightTable) -> Decoder:
    return FAMILIES[config.architecture].build(config, table)


def build_prediction_layer(config: ModelConfig, table: WeightTable, served: Decoder) -> Decoder:
    """For a config that `has_prediction_layer`."""
    return FAMILIES[config.architecture].build_prediction_layer(config, table, served)
