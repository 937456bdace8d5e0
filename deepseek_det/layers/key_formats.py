"""How V4 and V4.1 store their window's keys, their entries and their index keys."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from deepseek_det_kernels.compressed_format import E2M1, E4M3, MXFP8, NVFP4, KeyRows, Minifloat

from ..config.model_config import CompressedAttentionConfig
from .cache_spec import BufferSpec, Extent


class Cache(Protocol):
    window_pages: int

    def matrix(self, name: str) -> Tensor: ...


class KeyFormat(NamedTuple):
    """How one kind of key is stored, in up to three buffers."""

    name: str
    coded_dim: int
    rotary_dim: int  # of the last columns, if they are kept apart
    rounding: Minifloat | None

    def buffers(self, dtype: torch.dtype, extent: Extent) -> list[BufferSpec]:
        parts = [("codes", self.coded_dim, dtype)]
        if kind := self.rounding:
            runs = 1 << ((self.coded_dim - 1) // kind.run).bit_length()  # rows stay aligned
            width = self.coded_dim // kind.codes_per_byte
            parts = [("codes", width, torch.uint8), ("scales", runs, torch.uint8)]
        if self.rotary_dim:
            parts.append(("rotary", self.rotary_dim, dtype))
        return [
            BufferSpec(f"{self.name}_{part}", 1, size, own, extent) for part, size, own in parts
        ]

    def rows(self, cache: Cache) -> KeyRows:
        rotary = cache.matrix(f"{self.name}_rotary") if self.rotary_dim else None
        scales = cache.matrix(f"{self.name}_scales") if self.rounding else None
        return KeyRows(cache.matrix(f"{self.name}_codes"), rotary, scales, self.rounding)


class KeyFormats(NamedTuple):
    window: KeyFormat
    entries: KeyFormat
    index_keys: KeyFormat

    @staticmethod
    def of(config: CompressedAttentionConfig) -> "KeyFormats":
        """V4 keeps the rotary columns in 16 bits. V4.1 rounds them too, and its entries to FP4."""
        apart = 0 if config.is_v41 else config.rope_dim
        roundings = (MXFP8, NVFP4, E2M1) if config.is_v41 else (E4M3, E4M3, E2M1)
        window, entries, index = roundings if config.rounds_keys else (None, None, None)
        return KeyFormats(
            KeyFormat("window", config.head_dim - apart, apart, window),
            KeyFormat("entry", config.head_dim - apart, apart, entries),
            KeyFormat("index", config.index_head_dim, 0, index),
        )
