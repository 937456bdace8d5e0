"""From a config's `architectures` to the file that knows the family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from ..config.fields import Fields
from ..config.files import read_json
from ..config.model_config import ModelConfig
from ..config.rope import with_overrides
from ..errors import StartupError
from ..layers.decoder import Decoder
from ..weights.deepseek_v4 import RandomV4Source, V4Files, with_v4_names
from ..weights.sources import RandomSource, Source, open_checkpoint
from ..weights.table import WeightTable
from ..weights.tensor_source import Rename, with_experts_unstacked
from . import deepseek, deepseek_v4, deepseek_v4_config, deepseek_v41_config, gpt_oss, llama, qwen
from .config_fields import StopIds


@dataclass(frozen=True)
class Family:
    """How a family's config is read and its layers are built, and how its tensors are named."""

    read: Callable[[Fields, str], ModelConfig]
    build: Callable[[ModelConfig, WeightTable], Decoder]
    build_mtp: Callable[[ModelConfig, WeightTable, Decoder], Decoder] | None = None
    open_checkpoint: Callable[[Path, ModelConfig], Source] = open_checkpoint
    random_source: Callable[[torch.device, ModelConfig], Source] = RandomSource
    rename_tensors: Rename = with_experts_unstacked


_DEEPSEEK = Family(deepseek.read, deepseek.build, deepseek.build_mtp)
_V4 = Family(
    deepseek_v4_config.read,
    deepseek_v4.build,
    deepseek_v4.build_mtp,
    open_checkpoint=V4Files,
    random_source=RandomV4Source,
    rename_tensors=with_v4_names,
)
_QWEN = Family(qwen.read, qwen.build)
FAMILIES = {
    "DeepseekV2ForCausalLM": _DEEPSEEK,
    "DeepseekV3ForCausalLM": _DEEPSEEK,
    "DeepseekV32ForCausalLM": _DEEPSEEK,
    "DeepseekV4ForCausalLM": _V4,
    "DeepseekV41ForCausalLM": replace(_V4, read=deepseek_v41_config.read),
    "Glm4MoeLiteForCausalLM": _DEEPSEEK,
    "GlmMoeDsaForCausalLM": _DEEPSEEK,
    "GptOssForCausalLM": Family(gpt_oss.read, gpt_oss.build),
    "LlamaForCausalLM": Family(llama.read, llama.build),
    "Qwen2ForCausalLM": _QWEN,
    "Qwen3ForCausalLM": _QWEN,
    "Qwen3MoeForCausalLM": _QWEN,
}


def parse_config(values: Mapping[str, Any]) -> ModelConfig:
    config = Fields(values)
    names = values.get("architectures")
    if not (isinstance(names, list) and names and isinstance(names[0], str)):
        raise config.refuse("architectures", "it must list the model's class")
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


def family_of(config: ModelConfig) -> Family:
    return FAMILIES[config.architecture]


def checkpoint_source(folder: Path, config: ModelConfig) -> Source:
    return family_of(config).open_checkpoint(folder, config)


def random_source(device: torch.device, config: ModelConfig) -> Source:
    return family_of(config).random_source(device, config)


def build_decoder(config: ModelConfig, table: WeightTable) -> Decoder:
    if config.quantization:
        table.power_of_two_scales = config.quantization.power_of_two_scales
        table.fp8_block = config.quantization.block
    return family_of(config).build(config, table)


def build_drafter(
    config: ModelConfig, table: WeightTable, served: Decoder
) -> tuple[Decoder, Decoder]:
    """Lay out the checkpoint's own drafter: DSpark, or else its MTP layer.

    Returns the served decoder, which now puts out what the drafter reads, and the drafter.
    An update may leave the drafter's tensors out.
    """
    served_names = set(table.placements)
    drafter: Decoder
    if config.dspark:
        served = served.feeding_dspark(config.dspark.taps)
        drafter = deepseek_v4.build_dspark(config, table, served)
    else:
        served = served.feeding_mtp()
        drafter = cast(Callable[..., Decoder], family_of(config).build_mtp)(config, table, served)
    table.optional = frozenset(table.placements.keys() - served_names)
    return served, drafter
