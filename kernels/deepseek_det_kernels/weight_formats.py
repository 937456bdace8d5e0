"""The formats of a weight: a plain tensor, or quantized values with their scales.

A weight is a matrix [rows, depth], or a stack of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
from torch import Tensor

from .bit_layouts import FP4_LAYOUT, FP8_LAYOUT, packed, unpacked_values

FP8_BLOCK = 128
FP8_MAX = 448.0
# Numbers below these limits round to the format's largest value, or to a smaller one.
FP8_LIMIT = 464.0
FP4_LIMIT = 7.0
MX_RUN = 32  # the weights that share a scale in the MX formats
LARGEST_MXFP8_SCALE = 2.0**7  # with the 2 ** 120 that widening needs, it fits a bfloat16
MX_DEPTH = 128  # the depth of an `Fp4Weight` or an `Mxfp8Weight` is a multiple of this


@dataclass(frozen=True)
class Quantized(ABC):
    values: Tensor
    scales: Tensor

    @property
    @abstractmethod
    def shape(self) -> torch.Size: ...

    @abstractmethod
    def dequantized(self, dtype: torch.dtype) -> Tensor: ...

    def words(self) -> tuple[Tensor, Tensor]:
        """The values and the scales as int32, if both are bytes."""
        return self.values.view(torch.int32), self.scales.view(torch.int32)


def _powers_of_two(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).clamp_(min=1 << 22).view(torch.float32)


@dataclass(frozen=True)
class Fp8Weight(Quantized):
    """E4M3 in blocks: W[i, j] = values[i, j] * scales[i // block_rows, j // 128].

    `block_rows` is under 128 when matrices were stacked or sharded off the checkpoint's grid. The
    scales then repeat.
    """

    block_rows: int = FP8_BLOCK
    power_of_two_scales: bool = False  # for the activations that meet this weight (ue8m0)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        rows, columns = self.shape[-2:]
        scales = self.scales.repeat_interleave(self.block_rows, -2)[..., :rows, :]
        scales = scales.repeat_interleave(FP8_BLOCK, -1)[..., :columns]
        return (self.values.float() * scales).to(dtype)


@dataclass(frozen=True)
class Mxfp8Weight(Quantized):
    """E4M3 bytes, of which each run of 32 is scaled by 2 ** (its scale - 127).

    The scales are uint8 [..., rows / block_rows, runs]. The values are `laid_out`.
    """

    block_rows: int

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @staticmethod
    def laid_out(codes: Tensor, out: Tensor | None = None) -> Tensor:
        """Put column 16 a + 8 b + 2 c + d of every 64 in place 16 c + 4 a + 2 b + d, and pack.

        Then 16 bytes in a row are what one thread gives to four tensor-core instructions.
        """
        shuffled = codes.unflatten(-1, (-1, 4, 2, 4, 2)).movedim(-2, -4).flatten(-5)
        return packed(shuffled, FP8_LAYOUT, out)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        values = unpacked_values(self.values, FP8_LAYOUT).unflatten(-1, (-1, 4, 4, 2, 2))
        runs = values.movedim(-4, -2).flatten(-5).unflatten(-1, (-1, MX_RUN))
        factors = _powers_of_two(self.scales).repeat_interleave(self.block_rows, -2)
        return runs.mul_(factors[..., None]).flatten(-2).to(dtype)


@dataclass(frozen=True)
class Mxfp4Weight(Quantized):
    """E2M1 codes, of which each run of 32 is scaled by 2 ** (its scale - 127).

    The values are uint8 [..., rows, runs, 16], with the low half of a byte first. The scales are
    uint8 [..., rows, runs].
    """

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.scales.shape[:-1], self.scales.shape[-1] * MX_RUN))

    def _unscaled(self) -> Tensor:
        by_code = torch.tensor(FP4_LAYOUT.values, device=self.values.device)
        by_byte = torch.cartesian_prod(by_code, by_code).flip(1)
        return torch.embedding(by_byte, self.values.int()).flatten(-2)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return self._unscaled().mul_(_powers_of_two(self.scales)[..., None]).flatten(-2).to(dtype)


class Fp4Weight(Mxfp4Weight):
    """DeepSeek's MXFP4, for a quicker product: its values are `laid_out`, in whole MX_DEPTHs."""

    @staticmethod
    def laid_out(codes: Tensor, out: Tensor | None = None) -> Tensor:
        return packed(codes, FP4_LAYOUT, out)

    def _unscaled(self) -> Tensor:
        return unpacked_values(self.values, FP4_LAYOUT)


Weight = Tensor | Quantized
AnyWeight = TypeVar("AnyWeight", bound=Weight)


@dataclass(frozen=True)
class Fp8Rows:
    """Activations that are already quantized for an `Fp8Weight`. The FP8 products accept them."""

    values: Tensor  # [shares * tokens, width / shares]
    scales: Tensor  # [tokens, runs]
    dtype: torch.dtype  # of the activations before, and so of the product
    shares: int = 1  # blocks of whole runs that lie one after the other, as ranks sent them

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.values.shape[1] * self.shares))

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __len__(self) -> int:
        return len(self.scales)

    def joined(self) -> "Fp8Rows":
        """The same rows, with values [tokens, width]."""
        if self.shares == 1:
            return self
        blocks = self.values.view(torch.int64).unflatten(0, (self.shares, -1))
        values = blocks.transpose(0, 1).flatten(1).view(self.values.dtype)
        return replace(self, values=values, shares=1)

    def __getitem__(self, rows: Tensor | slice) -> "Fp8Rows":
        values = self.joined().values.view(torch.uint8)[rows].view(self.values.dtype)
        return Fp8Rows(values, self.scales[rows], self.dtype)

    def new_empty(self, *shape: int) -> Tensor:
        return self.values.new_empty(shape, dtype=self.dtype)


Rows = Tensor | Fp8Rows


def tensors_of(weight: Weight) -> tuple[Tensor, ...]:
    return (weight,) if isinstance(weight, Tensor) else (weight.values, weight.scales)


def map_tensors(weight: AnyWeight, change: Callable[[Tensor], Tensor]) -> AnyWeight:
    """Change the leading dimensions of a weight in any format."""
    if isinstance(weight, Tensor):
        return cast(AnyWeight, change(weight))
    quantized = cast(Quantized, weight)
    values, scales = map(change, tensors_of(quantized))
    return cast(AnyWeight, replace(quantized, values=values, scales=scales))


def as_tensor(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantized(dtype)
