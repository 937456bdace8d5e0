"""Where weights come from: safetensors files, or a seeded generator."""

import hashlib
import math
import re
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from deepseek_det_kernels.weight_formats import FP8_BLOCK, MX_RUN

from ..config.model_config import ModelConfig
from ..errors import StartupError
from .files import open_files
from .names import EMBEDDING, HEAD, SCALES, StackedPlace, stacked_place


def are_tied(embedding: Tensor, head: Tensor) -> bool:
    is_one_tensor = embedding.data_ptr() == head.data_ptr() and embedding.shape == head.shape
    return is_one_tensor or torch.equal(embedding, head.to(embedding))


def is_packed(name: str) -> bool:
    """Whether the tensor is one of the two, both uint8, that hold MXFP4 matrices."""
    return name.endswith(("_proj_blocks", "_proj_scales"))


class Source(Protocol):
    def is_fp8(self, name: str) -> bool: ...

    def problem(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Why the tensor cannot be read with this shape, if it cannot."""

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor: ...


class SafetensorsSource:
    """The files are mapped, and a tensor is read only when it is copied to its place."""

    _embedding = EMBEDDING  # its name in the files

    def __init__(self, folder: Path) -> None:
        self.files = open_files(folder)

    def tie_embeddings(self) -> None:
        """Tie the embedding and the head. A file may hold the tensor under either name, or both."""
        if HEAD in self.files and EMBEDDING not in self.files:
            self._embedding = HEAD
        elif HEAD in self.files:
            embedding, head = (self.files[name].get_tensor(name) for name in (EMBEDDING, HEAD))
            if not are_tied(embedding, head):
                raise StartupError(
                    f"tensor {HEAD} differs from {EMBEDDING}, but tie_word_embeddings is true; "
                    "to use both, set it to false in config.json or --json-model-override-args"
                )

    def _stored(self, name: str) -> tuple[str, StackedPlace | None]:
        """The tensor of the files that is this one, or that holds it."""
        place = None if name in self.files else stacked_place(name)
        if place and place.stack in self.files:
            return place.stack, place
        return (self._embedding if name == EMBEDDING else name), None

    def is_fp8(self, name: str) -> bool:
        name, _ = self._stored(name)
        return name in self.files and self.files[name].get_slice(name).get_dtype() == "F8_E4M3"

    def problem(self, name: str, shape: tuple[int, ...]) -> str | None:
        name, place = self._stored(name)
        if name not in self.files:
            return "is missing"
        header = self.files[name].get_slice(name)
        if header.get_dtype() not in (
            ("U8",) if is_packed(name) else ("BF16", "F16", "F32", "F64", "F8_E4M3")
        ):
            return f"has the unsupported type {header.get_dtype()}"
        found = tuple(header.get_shape())
        if place:
            fits = found[1:] == (place.parts * shape[0], *shape[1:]) and place.expert < found[0]
            return None if fits else f"of shape {shape} is not in {name}, which has shape {found}"
        return None if found == shape else f"has shape {found}, but the config gives {shape}"

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        name, place = self._stored(name)
        if place:
            expert = self.files[name].get_slice(name)[place.expert]
            return expert.tensor_split(place.parts)[place.part][index]
        return self.files[name].get_tensor(name)[index]


def open_checkpoint(folder: Path, config: ModelConfig) -> SafetensorsSource:
    source = SafetensorsSource(folder)
    # torch.compile, DDP and PEFT each put a prefix before every name.
    wrapped = [name for name in source.files if name.endswith(f".{EMBEDDING}")]
    if wrapped and EMBEDDING not in source.files:
        raise StartupError(
            f"the tensors' names begin with {wrapped[0].removesuffix(EMBEDDING)!r}; "
            "save the model itself, not its wrapper"
        )
    if config.tied_embeddings:
        source.tie_embeddings()
    return source


class RandomSource:
    """Random weights, each seeded by its name and scaled so that activations stay of order one."""

    def __init__(self, device: torch.device, config: ModelConfig) -> None:
        self.device = device
        self.fp8 = config.is_fp8

    def is_fp8(self, name: str) -> bool:
        is_matrix = name.endswith(".weight") and re.search(r"_proj|\.wq_b|\.wk", name)
        return bool(self.fp8 and is_matrix and not re.search("eh_proj|weights_proj", name))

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
                low = 126 + round(math.log2(gain / 4 * (shape[-1] * MX_RUN) ** -0.5))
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
