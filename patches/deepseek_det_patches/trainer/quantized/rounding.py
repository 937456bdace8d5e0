"""Rounds a matrix to FP8 or MXFP4, and back.

A block keeps the checkpoint's scale, doubled as often as its largest weight needs. So dequantized
weights round back to the checkpoint's own bytes, which a scale taken from their maximum would not
give. Every step is exact or correctly rounded, so all devices agree.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.bit_layouts import FP4_LAYOUT
from deepseek_det_kernels.weight_formats import FP4_LIMIT, FP8_LIMIT, FP8_MAX, MX_RUN, Mxfp4Weight

FP4_SIGN = 8
FP4_MIDPOINTS = [(low + high) / 2 for low, high in pairwise(FP4_LAYOUT.values[:FP4_SIGN])]


def _grown(scales: Tensor, largest: Tensor, limit: float) -> Tensor:
    scales = scales.double().clamp(min=torch.finfo(torch.float32).tiny)
    excess = (largest.double() / (scales * limit)).clamp(min=0.5)
    return (scales * (excess / excess.frexp().mantissa)).float()


def _blocks(matrix: Tensor, block: int) -> Tensor:
    """The matrix, padded if it must be, as [row blocks, block, column blocks, block]."""
    rows, columns = matrix.shape
    padding = 0, -columns % block, 0, -rows % block
    padded = F.pad(matrix, padding) if any(padding) else matrix
    return padded.unflatten(1, (-1, block)).unflatten(0, (-1, block))


def _matrix(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def to_fp8(matrix: Tensor, scales: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Return E4M3 values and float32 scales. The last block of either dimension may be short."""
    blocks = _blocks(matrix, block)
    scales = _grown(scales, blocks.abs().amax((1, 3)), FP8_LIMIT)
    values = (blocks / scales[:, None, :, None]).clamp_(-FP8_MAX, FP8_MAX)  # in float32
    return _matrix(values, matrix.shape).to(torch.float8_e4m3fn), scales


def from_fp8(values: Tensor, scales: Tensor, block: int) -> Tensor:
    """Return the weights in float32."""
    blocks = _blocks(values.float(), block)
    return _matrix(blocks.mul_(scales.float()[:, None, :, None]), values.shape)


def to_mxfp4(matrix: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values and the scales of an `Mxfp4Weight`. A tie rounds toward zero."""
    runs = matrix.float().unflatten(1, (-1, MX_RUN))
    sizes = runs.abs()
    scales = _grown((exponents.int() << 23).view(torch.float32), sizes.amax(2), FP4_LIMIT)
    midpoints = runs.new_tensor(FP4_MIDPOINTS)
    codes = torch.bucketize((sizes / scales[..., None]).contiguous(), midpoints, out_int32=True)
    codes += FP4_SIGN * runs.signbit()
    values = codes[..., ::2] | codes[..., 1::2] << 4
    return values.to(torch.uint8), (scales.view(torch.int32) >> 23).to(torch.uint8)


def round_to_fp8(
    masters: Tensor, first: Tensor, block: int, out: tuple[Tensor, Tensor, Tensor | None]
) -> None:
    """As the kernel of this name. One matrix at a time is widened to float32."""
    first, values, scales = (x.view(len(masters), -1, x.shape[-1]) for x in (first, *out[:2]))
    rounded = None if out[2] is None else out[2].view_as(masters)
    for index, matrix in enumerate(masters):
        values[index], scales[index] = to_fp8(matrix, first[index], block)
        if rounded is not None:
            rounded[index] = from_fp8(values[index], scales[index], block)


def round_to_mxfp4(
    masters: Tensor, first: Tensor, out: tuple[Tensor, Tensor, Tensor | None]
) -> None:
    """As the kernel of this name."""
    values, scales, rounded = out
    for index, matrix in enumerate(masters):
        values[index], scales[index] = to_mxfp4(matrix, first[index])
        if rounded is not None:
            rounded[index] = Mxfp4Weight(values[index], scales[index]).dequantized(rounded.dtype)
