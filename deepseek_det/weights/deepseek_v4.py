"""V4's and V4.1's tensors, whose names and formats are DeepSeek's own and not transformers'."""

import functools
import hashlib
import math
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from deepseek_det_kernels.weight_formats import MX_RUN

from ..config.model_config import ExpertsConfig, ModelConfig, Quantization
from ..errors import StartupError
from .files import open_files
from .names import SCALES
from .table import WeightTable

# From either form that transformers saves, in this order. A published name passes unchanged.
_RENAMES = [
    (re.compile(pattern), published)
    for pattern, published in (
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^lm_head\.", "head."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
        (r"\.input_layernorm\.", ".attn_norm."),
        (r"\.post_attention_layernorm\.", ".ffn_norm."),
        (r"\.self_attn\.", ".attn."),
        (r"\.mlp\.", ".ffn."),
        (r"\.compressor\.indexer\.(scorer\.|(?=q_b_proj))", ".indexer."),
        (r"\.compressor\.indexer\.", ".indexer.compressor."),
        (r"\.compressor\.kv_norm\.", ".compressor.norm."),
        (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
        (r"\.q_a_norm\.", ".q_norm."),
        (r"\.(q_a|q_b|o_a|o_b|kv)_proj\.", r".w\1."),
        (r"\.gate_proj\.", ".w1."),
        (r"\.down_proj\.", ".w2."),
        (r"\.up_proj\.", ".w3."),
        (r"\.position_bias$", ".ape"),
        (r"\.sinks$", ".attn_sink"),
        (r"\.e_score_correction_bias$", ".bias"),
        (rf"\.weight{SCALES}$", ".scale"),
    )
]
_STACKS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_EXPERT = re.compile(r"\.experts\.\d+\.")
_TABLE = ".engram.embed."
RANDOM_TABLE_ROWS = 2**12  # a random table repeats after so many rows
_RANDOM_FP8 = r"\.(w[123]|w[qo]_[ab]|(attn|engram)\.wkv|(e|h|main)_proj)\.weight$"
_FLOATS = ("BF16", "F16", "F32", "F64", "F8_E4M3")
_BYTES = ("I8", "U8", "F8_E8M0")
DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}


class Stored(NamedTuple):
    """A tensor, or an expert's rows of a stack."""

    name: str
    shape: tuple[int, ...]
    part: tuple[Any, ...] = ()


@functools.lru_cache(maxsize=2**14)  # a trainer sends the same names at every step
def _published_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def published_tensors(shapes: dict[str, tuple[int, ...]]) -> dict[str, Stored]:
    """Where each published tensor is, among tensors of these names and shapes."""
    found: dict[str, Stored] = {}
    for name, shape in shapes.items():
        published = _published_name(name)
        prefix, _, kind = published.rpartition(".")
        parts = _STACKS.get(kind.removesuffix(SCALES))
        own = {published: Stored(name, shape)}
        if parts and len(shape) == 3 and shape[1] % len(parts) == 0:
            height = shape[1] // len(parts)
            suffix = "scale" if kind.endswith(SCALES) else "weight"
            own = {
                f"{prefix}.{expert}.{part}.{suffix}": Stored(
                    name, (height, shape[2]), (expert, slice(top, top + height))
                )
                for expert in range(shape[0])
                for part, top in zip(parts, range(0, shape[1], height or 1), strict=False)
            }
        for published, stored in own.items():
            if (other := found.setdefault(published, stored)) is not stored:
                raise StartupError(f"tensors {other.name} and {name} are both {published}")
    return found


def stored_name(name: str) -> str:
    """The loader has another name for an FP8 matrix's scales."""
    return name.replace(f".weight{SCALES}", ".scale")


def _is_packed(name: str, config: ModelConfig) -> bool:
    """Whether the loader takes the tensor as bytes: FP4 experts, and FP8 tables of Engram."""
    if _TABLE in name:
        return config.is_fp8
    return cast(ExpertsConfig, config.experts).fp4 and bool(_EXPERT.search(name))


class V4Source(ABC):
    def __init__(self, config: ModelConfig, shapes: dict[str, tuple[int, ...]]) -> None:
        self._experts = cast(ExpertsConfig, config.experts)
        self._config = config
        self._is_quantized = config.quantization is not None
        self.stored = published_tensors(shapes)

    @abstractmethod
    def _dtype(self, stored: Stored) -> str:
        """The tensor's type, as safetensors spells it."""

    @abstractmethod
    def _tensor(self, stored: Stored) -> Tensor: ...

    def is_fp8(self, name: str) -> bool:
        return name in self.stored and self._dtype(self.stored[name]) == "F8_E4M3"

    def _dtypes(self, name: str) -> tuple[str, ...]:
        if name.endswith(".tid2eid"):
            return ("I32", "I64")
        if _is_packed(name, self._config):
            return ("F8_E4M3", "U8") if name.endswith(f"{_TABLE}weight") else _BYTES
        if _TABLE in name:  # without quantization_config its scales would not be read
            return _FLOATS[:-1]
        return (*_FLOATS, "F8_E8M0") if name.endswith(SCALES) else _FLOATS

    def problem(self, name: str, shape: tuple[int, ...]) -> str | None:
        stored = self.stored.get(stored_name(name))
        if stored is None:
            return (
                f"is missing (published as {stored_name(name)})" if SCALES in name else "is missing"
            )
        if (dtype := self._dtype(stored)) not in self._dtypes(name):
            advice = '; set expert_dtype to "fp4" or "fp8", as the experts are stored'
            if not self._is_quantized and dtype in _BYTES:
                advice = "; FP4 experts are never dequantized, so they need quantization_config"
            return f"has the unsupported type {dtype}{advice if _EXPERT.search(name) else ''}"
        if stored.shape != shape:
            return f"has shape {stored.shape}, but the config gives {shape}"
        if name.endswith(".tid2eid"):
            ids = self._tensor(stored)
            if ((ids < 0) | (ids >= self._experts.count)).any():
                return f"lists an expert that is not one of the {self._experts.count}"
        return None

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        tensor = self._tensor(self.stored[stored_name(name)])
        tensor = tensor.view(torch.uint8) if _is_packed(name, self._config) else tensor
        return tensor[index] if index else tensor


class V4Files(V4Source):
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._files = open_files(folder)
        shapes = {name: file.get_slice(name).get_shape() for name, file in self._files.items()}
        super().__init__(config, {name: tuple(shape) for name, shape in shapes.items()})

    def _dtype(self, stored: Stored) -> str:
        return self._files[stored.name].get_slice(stored.name).get_dtype()

    def _tensor(self, stored: Stored) -> Tensor:
        return self._files[stored.name].get_tensor(stored.name)[stored.part]


class V4Tensors(V4Source):
    """A trainer's, under any of the names that a checkpoint may have."""

    def __init__(self, tensors: dict[str, Tensor], config: ModelConfig) -> None:
        self._tensors = tensors
        super().__init__(config, {name: tuple(x.shape) for name, x in tensors.items()})

    def _dtype(self, stored: Stored) -> str:
        dtype = self._tensors[stored.name].dtype
        return DTYPE_NAMES.get(dtype, str(dtype))

    def _tensor(self, stored: Stored) -> Tensor:
        tensor = self._tensors[stored.name]
        return tensor[stored.part] if stored.part else tensor

    def as_loaded(self) -> dict[str, Tensor]:
        """Under the loader's names, and in its types."""
        tensors = {}
        for name, stored in self.stored.items():
            is_scale = name.endswith(".scale") and not _is_packed(name, self._config)
            name = name.removesuffix("scale") + f"weight{SCALES}" if is_scale else name
            if problem := self.problem(name, stored.shape):
                raise StartupError(f"tensor {stored.name} {problem}")
            tensor = self.read(name, stored.shape, ())
            tensors[name] = tensor.float() if is_scale else tensor
        return tensors


def with_v4_names(
    tensors: dict[str, Tensor], config: ModelConfig, table: WeightTable
) -> dict[str, Tensor]:
    return V4Tensors(tensors, config).as_loaded()


class RandomV4Source:
    """Random weights in the published formats. Each tensor is seeded by its name."""

    def __init__(self, device: torch.device, config: ModelConfig) -> None:
        self._device = device
        self._config = config
        self._experts = cast(ExpertsConfig, config.experts)

    def is_fp8(self, name: str) -> bool:
        is_matrix = re.search(_RANDOM_FP8, name)
        return bool(self._config.is_fp8 and is_matrix and not _is_packed(name, self._config))

    def problem(self, name: str, shape: tuple[int, ...]) -> str | None:
        return None

    def _table_rows(self, name: str, width: int, options: dict[str, Any]) -> Tensor:
        shape = RANDOM_TABLE_ROWS, width
        if name.endswith(".scale"):
            return torch.randint(120, 123, shape, dtype=torch.uint8, **options)
        x = torch.randn(shape, dtype=torch.float32, **options)
        return (64 * x).to(torch.float8_e4m3fn).view(torch.uint8) if self._config.is_fp8 else x

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        generator = torch.Generator(self._device).manual_seed(seed)
        options: dict[str, Any] = {"generator": generator, "device": self._device}
        if _TABLE in name:
            rows = torch.arange(
                *(index or (slice(None),))[0].indices(shape[0]), device=self._device
            )
            return self._table_rows(name, shape[1], options)[rows % RANDOM_TABLE_ROWS]
        if name.endswith(".tid2eid"):
            order = torch.rand(shape[0], self._experts.count, **options).argsort(stable=True)
            return order[:, : shape[1]].contiguous()[index]
        if name.endswith(".scale"):  # a random 4-bit weight is about 3 in size
            low = 127 + round(math.log2((shape[1] * MX_RUN) ** -0.5 / 4))
            return torch.randint(low, low + 2, shape, dtype=torch.uint8, **options)[index]
        if _is_packed(name, self._config):
            return torch.randint(256, shape, dtype=torch.uint8, **options)[index]
        if name.endswith(SCALES):
            block = cast(Quantization, self._config.quantization).block
            low = round(math.log2((shape[1] * block) ** -0.5 / 96))
            return torch.exp2(torch.randint(low, low + 2, shape, **options).float())[index]
        x = torch.randn(shape, dtype=torch.float32, **options)[index]
        if self.is_fp8(name):
            return (64 * x).clamp(-448, 448).to(torch.float8_e4m3fn)
        if name.endswith(("norm.weight", "_scale", "q_weight", "k_weight")):
            return 1 + 0.1 * x
        if name.endswith(("embed.weight", "_base", ".ape", "attn_sink")):
            return x
        if len(shape) == 1:
            return 0.1 * x
        return x * (3 if name == "head.weight" else 1) * shape[1] ** -0.5
