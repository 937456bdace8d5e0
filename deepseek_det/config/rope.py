"""RoPE frequencies, fixed at start."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch

from deepseek_det_kernels.formats import Rotary

from .fields import Fields, NonNegative, Positive, Size
from .validation import Document, integer, number

RopeType = Literal["default", "linear", "yarn", "llama3", "longrope"]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # float32 values
    interleaved: bool
    magnitude: float = 1.0  # multiplies cos and sin
    long_frequencies: tuple[float, ...] = ()  # longrope's, for contexts beyond `short_context`
    short_context: int = 0
    # The positions that scaling stretches the trained ones over. It moves no bit.
    reach: float = field(default=0, compare=False)

    def for_context(self, context_length: int) -> "Rope":
        is_long = self.long_frequencies and context_length > self.short_context
        frequencies = self.long_frequencies if is_long else self.frequencies
        return Rope(frequencies, self.interleaved, self.magnitude)

    def rotary(self, positions: int, device: torch.device) -> Rotary:
        # The angle is rounded to float32, as it was when the models were trained.
        frequencies = np.array(self.frequencies, np.float32)
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies).astype(np.float64)
        table = np.concatenate([np.cos(angles), np.sin(angles)], 1) * self.magnitude
        return Rotary(torch.from_numpy(table).float().to(device), self.interleaved)


class _TypeKey(Document):
    rope_type: RopeType


class _OlderTypeKey(Document):
    type: RopeType = "default"


class _RotatedShare(Document):
    partial_rotary_factor: Positive = 1.0


class _Theta(Document):
    rope_theta: Annotated[float, number(1, above=True)] = 1e4


class _Context(Document):
    max_position_embeddings: Size


class _TrainedContext(Document):
    original_max_position_embeddings: Annotated[int, integer(2, exact=True)]


class Scaling(Document):
    factor: Positive


class _Llama3(Scaling):
    low_freq_factor: Positive
    high_freq_factor: Positive


class _LongRope(Scaling):
    short_factor: list[Positive]
    long_factor: list[Positive]
    attention_factor: Positive | None = None


class _Yarn(Scaling):
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: NonNegative = 1.0
    mscale_all_dim: NonNegative = 0.0
    attention_factor: Positive | None = None


def rope_section(config: Fields) -> tuple[RopeType, Fields]:
    """The RoPE type and its settings, from a published config or one that transformers 5 saved."""
    section = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    if "rope_type" in section:
        return section.read(_TypeKey).rope_type, section
    return section.read(_OlderTypeKey).type, section


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def _rounded(frequencies: np.ndarray) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


def _slowed(base: np.ndarray, ramp: np.ndarray, factor: float) -> tuple[float, ...]:
    """Slow the frequencies: a `ramp` of 0 keeps one, and 1 divides it by `factor`."""
    ramp = np.clip(ramp, 0, 1)
    return _rounded(base * (1 - ramp + ramp / factor))


def _yarn(keys: _Yarn, base: np.ndarray, theta: float, trained: int, interleaved: bool) -> Rope:
    dim = 2 * len(base)

    def pair_that_turns(times: float) -> float:
        return dim * math.log(trained / (2 * math.pi * times)) / (2 * math.log(theta))

    low = pair_that_turns(keys.beta_fast)
    high = pair_that_turns(keys.beta_slow)
    if keys.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dim - 1)
    ramp = (np.arange(dim // 2) - low) / (high - low or 0.001)
    magnitude = yarn_magnitude(keys.factor, keys.mscale)
    magnitude /= yarn_magnitude(keys.factor, keys.mscale_all_dim)
    return Rope(_slowed(base, ramp, keys.factor), interleaved, keys.attention_factor or magnitude)


def _llama3(keys: _Llama3, base: np.ndarray, trained: int, interleaved: bool) -> Rope:
    span = keys.high_freq_factor - keys.low_freq_factor
    ramp = (keys.high_freq_factor - trained * base / (2 * math.pi)) / (span or 0.001)
    return Rope(_slowed(base, ramp, keys.factor), interleaved)


def _longrope(section: Fields, base: np.ndarray, trained: int, interleaved: bool) -> Rope:
    keys = section.read(_LongRope)
    for name in ("short_factor", "long_factor"):
        if len(getattr(keys, name)) != len(base):
            raise section.refuse(name, f"it must be a list of {len(base)} numbers")
    magnitude = math.sqrt(1 + math.log(keys.factor) / math.log(trained)) if keys.factor > 1 else 1.0
    return Rope(
        frequencies=_rounded(base / keys.short_factor),
        interleaved=interleaved,
        magnitude=keys.attention_factor or magnitude,
        long_frequencies=_rounded(base / keys.long_factor),
        short_context=trained,
    )


def read_rope(config: Fields, dim: int, interleaved: bool) -> Rope:
    kind, section = rope_section(config)
    for fields in (config, section):
        if fields.read(_RotatedShare).partial_rotary_factor != 1:
            raise fields.refuse("partial_rotary_factor", "only whole heads are rotated")
    if dim % 2:
        key = "qk_rope_head_dim" if "qk_rope_head_dim" in config else "head_dim"
        raise config.refuse(key, "it must be even")
    places = (section, config.section("rope_parameters"))
    theta = (
        next((place for place in places if "rope_theta" in place), config).read(_Theta).rope_theta
    )
    base = theta ** -(np.arange(0, dim, 2) / dim)
    if kind == "default":
        return Rope(_rounded(base), interleaved)
    longest = config.read(_Context).max_position_embeddings
    if kind == "linear":
        factor = section.read(Scaling).factor
        return Rope(_rounded(base / factor), interleaved, reach=longest * factor)

    place = config if "original_max_position_embeddings" in config else section
    place = place.with_defaults(original_max_position_embeddings=longest)
    trained = place.read(_TrainedContext).original_max_position_embeddings
    section = section.with_defaults(factor=longest / trained)
    if kind == "longrope":
        return _longrope(section, base, trained, interleaved)
    if kind == "llama3":
        return _llama3(section.read(_Llama3), base, trained, interleaved)
    keys = section.read(_Yarn)
    return replace(_yarn(keys, base, theta, trained, interleaved), reach=trained * keys.factor)


def with_overrides(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Top-level keys are replaced. RoPE has two spellings, and an override in either one wins."""
    values = {**saved, **overrides}
    if overrides.get("rope_parameters") and "rope_scaling" not in overrides:
        values.pop("rope_scaling", None)
    parameters = Fields(saved).section("rope_parameters").values
    if overrides.get("rope_theta") is None and parameters.get("rope_theta") is not None:
        values["rope_theta"] = parameters["rope_theta"]
    elif parameters and "rope_parameters" not in overrides:
        values["rope_parameters"] = {**parameters, "rope_theta": None}
    # DeepSeek-V4 has a section for each kind of layer.
    for kind, key in (("main", "rope_theta"), ("compress", "compress_rope_theta")):
        section = parameters.get(kind)
        if key in overrides and isinstance(section, dict) and "rope_parameters" not in overrides:
            section = section | {"rope_theta": overrides[key]}
            values["rope_parameters"] = {**values["rope_parameters"], kind: section}
    return values
