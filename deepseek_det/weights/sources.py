"""Where weights come from: safetensors files, or a seeded generator."""

import hashlib
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from deepseek_det_kernels.formats import FP8_BLOCK
from deepseek_det_kernels.mxfp4_format import RUN

from ..config.files import read_json
from ..errors import StartupError

SCALES = "_scale_inv"  # the suffix of an FP8 matrix's scales
LFS_POINTER = b"version https://git-lfs"


def is_packed(name: str) -> bool:
    """Whether the tensor is one of the two, both uint8, that hold MXFP4 matrices."""
    return name.endswith(("_proj_blocks", "_proj_scales"))


class Source(Protocol):
    def is_fp8(self, name: str) -> bool: ...

    def problem(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Why the tensor cannot be read with this shape, if it cannot."""

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor: ...


def _damage(path: Path, error: Exception) -> str:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            return "is a Git LFS pointer, not the weights; run `git lfs pull`"
    return f"is truncated or damaged: {error}"


class SafetensorsSource:
    """The files are mapped, and a tensor is read only when it is copied to its place."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        names = ["model.safetensors"]
        homes = {}
        if index.exists():
            weight_map = read_json(index).get("weight_map")
            if not isinstance(weight_map, dict) or not all(
                isinstance(name, str) for name in weight_map.values()
            ):
                raise StartupError(f"{index} has no weight_map from tensors to file names")
            names = sorted(set(weight_map.values()))
            homes = weight_map
        self.paths = [folder / name for name in names]
        self.files: dict[str, Any] = {}
        for name, path in zip(names, self.paths, strict=True):
            if not path.is_file():
                raise StartupError(f"{path} is missing; weights must be in safetensors files")
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} {_damage(path, error)}") from error
            # An edited checkpoint may keep a tensor's old copy in another file.
            tensors = file.keys()
            self.files.update(
                {tensor: file for tensor in tensors if homes.get(tensor, name) == name}
            )

    def is_fp8(self, name: str) -> bool:
        return name in self.files and self.files[name].get_slice(name).get_dtype() == "F8_E4M3"

    def problem(self, name: str, shape: tuple[int, ...]) -> str | None:
        if name not in self.files:
            return "is missing"
        header = self.files[name].get_slice(name)
        if header.get_dtype() not in (
            ("U8",) if is_packed(name) else ("BF16", "F16", "F32", "F64", "F8_E4M3")
        ):
            return f"has the unsupported type {header.get_dtype()}"
        found = tuple(header.get_shape())
        return None if found == shape else f"has shape {found}, but the config gives {shape}"

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        return self.files[name].get_tensor(name)[index]


class RandomSource:
    """Each tensor is seeded by its name alone, and scaled so that activations stay of order one."""

    def __init__(self, device: torch.device, fp8: bool = False) -> None:
        self.device = device
        self.fp8 = fp8

    def is_fp8(self, name: str) -> bool:
        return self.fp8 and "_proj" in name and name.endswith(".weight")

    def problem(self, name: str, shape: tuple[int, ...]) -> str | None:
        return None

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        generator = torch.Generator(self.device).manual_seed(seed)
        # Of gpt-oss's experts: some gates reach their limit.
        gain = 3 if "gate_up_proj" in name else 0.25
        if is_packed(name):
            low = 0
            high = 256
            if name.endswith("scales"):  # a random 4-bit weight is about 3 in size
                low = 126 + round(math.log2(gain / 4 * (shape[-1] * RUN) ** -0.5))
                high = low + 3
            return torch.randint(
                low, high, shape, generator=generator, dtype=torch.uint8, device=self.device
            )[index]
        x = torch.randn(shape, generator=generator, dtype=torch.float32, device=self.device)[index]
        if len(shape) == 3:
            return x * gain * shape[1] ** -0.5
        if name.endswith("sinks"):
            return 2 + x
        if name.endswith(SCALES):
            return (1 + 0.1 * x) * (shape[1] * FP8_BLOCK) ** -0.5 / 64
        if self.is_fp8(name):
            return (64 * x).clamp(-448, 448).to(torch.float8_e4m3fn)
        if len(shape) == 1 or name.endswith("bias"):
            return 1 + 0.1 * x if "norm" in name else 0.1 * x
        return (
            x if "embed_tokens" in name else x * (3 if "lm_head" in name else 1) * shape[-1] ** -0.5
        )
