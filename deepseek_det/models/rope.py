"""RoPE frequencies, fixed at start."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from deepseek_det_kernels.formats import Rotary

from .fields import Fields

TYPES = ("default", "linear", "yarn", "llama3", "longrope")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # float32 values
    interleaved: bool
    magnitude: float = 1.0  # multiplies cos and sin
    long_frequencies: tuple[float, ...] = ()  # longrope's, for contexts beyond `short_context`
    short_context: int = 0

    def for_context(self, context_length: int) -> "Rope":
        is_long = self.long_frequencies and context_length > self.short_context
        return Rope(self.long_frequencies if is_long else self.frequencies, self.interleaved, self.magnitude)

    def rotary(self, positions: int, device: torch.device) -> Rotary:
        # The angle is rounded to float32, as it was when the models were trained.
        frequencies = np.array(self.frequencies, np.float32)
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies).astype(np.float64)
        table = np.concatenate([np.cos(angles), np.sin(angles)], 1) * self.magnitude
        return Rotary(torch.from_numpy(table).float().to(device), self.interleaved)


def rope_section(config: Fields) -> tuple[str, Fields]:
    """The RoPE type and its settings, from a published config or one that transformers 5 saved."""
    section = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    return section.choice("rope_type" if "rope_type" in section else "type", TYPES, "default"), section


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def _yarn_ramp(section: Fields, dim: int, theta: float, trained: int) -> np.ndarray:
    low, high = (
        dim * math.log(trained / (2 * math.pi * section.number(key, turns))) / (2 * math.log(theta))
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if section.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    return np.clip((np.arange(dim // 2) - low) / (high - low or 0.001), 0, 1)


def _rounded(frequencies: np.ndarray) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


def read_rope(config: Fields, dim: int, interleaved: bool) -> Rope:
    kind, section = rope_section(config)
    for fields in (config, section):
        if fields.number("partial_rotary_factor", 1) != 1:
            raise fields.refuse("partial_rotary_factor", "only whole heads are rotated")
    if dim % 2:
        raise config.refuse("qk_rope_head_dim" if "qk_rope_head_dim" in config else "head_dim", "it must be even")
    theta = section.number(
        "rope_theta", config.section("rope_parameters").get("rope_theta") or config.number("rope_theta", 1e4)
    )
    if theta <= 1:
        raise (section if "rope_theta" in section else config).refuse("rope_theta", "it must be more than 1")
    base = theta ** -(np.arange(0, dim, 2) / dim)
    if kind == "default":
        return Rope(_rounded(base), interleaved)
    if kind == "linear":
        return Rope(_rounded(base / section.number("factor")), interleaved)

    longest, key = config.integer("max_position_embeddings"), "original_max_position_embeddings"
    trained = (config if key in config else section).integer(key, longest, least=2)
    factor, magnitude = section.number("factor", longest / trained), 1.0
    if kind == "longrope":
        magnitude = math.sqrt(1 + math.log(factor) / math.log(trained)) if factor > 1 else 1.0
        short, long = (_rounded(base / section.numbers(name, dim // 2)) for name in ("short_factor", "long_factor"))
        return Rope(short, interleaved, section.number("attention_factor", magnitude), long, trained)
    if kind == "llama3":
        low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
        ramp = np.clip((high - trained * base / (2 * math.pi)) / (high - low or 0.001), 0, 1)
    else:
        ramp = _yarn_ramp(section, dim, theta, trained)
        magnitude = yarn_magnitude(factor, section.number("mscale", 1, allow_zero=True))
        magnitude /= yarn_magnitude(factor, section.number("mscale_all_dim", 0, allow_zero=True))
        magnitude = section.number("attention_factor", magnitude)
    return Rope(_rounded(base * (1 - ramp + ramp / factor)), interleaved, magnitude)
