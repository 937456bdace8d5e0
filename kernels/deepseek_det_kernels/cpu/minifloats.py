"""Rounding to E4M3 and E2M1, in runs that share a scale. Ties go to the even code."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..compressed_format import E2M1, Minifloat


def _powers(exponents: Tensor) -> Tensor:
    """Of biased exponents."""
    return (exponents.int() << 23).view(torch.float32)


def _sign_bit(kind: Minifloat) -> int:
    return 3 if kind is E2M1 else 7


def encode(x: Tensor, kind: Minifloat) -> tuple[Tensor, Tensor]:
    """A uint8 code for each value, and the biased exponent of each run's scale."""
    width = x.shape[-1]
    runs = pad(x.float(), (0, -width % kind.run)).unflatten(-1, (-1, kind.run))
    peaks = runs.abs().amax(-1, keepdim=True).clamp_(min=kind.least_peak)
    scales = ((peaks * (1 / kind.largest)).view(torch.int32) + 0x7FFFFF >> 23).clamp_(1, 253)
    sizes = (runs.abs() * _powers(254 - scales)).clamp_(max=kind.largest)
    # Adding this power of two pushes the unwanted bits out of a float32.
    exponents = (sizes.view(torch.int32) >> 23).clamp_(127 + kind.least_exponent, 200)
    pusher = _powers(exponents + 23 - kind.mantissa_bits)
    steps = (sizes + pusher).view(torch.int32) - pusher.view(torch.int32)
    codes = steps + (exponents - 127 - kind.least_exponent << kind.mantissa_bits)
    sign_bit = _sign_bit(kind)
    codes = codes & (1 << sign_bit) - 1 | (runs < 0).int() << sign_bit
    return codes.flatten(-2)[..., :width].to(torch.uint8), scales[..., 0].to(torch.uint8)


def decode(codes: Tensor, scales: Tensor, kind: Minifloat, dtype: torch.dtype) -> Tensor:
    if kind is E2M1:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values = torch.cat([sizes, -sizes])[codes.long()]
    else:
        values = codes.view(torch.float8_e4m3fn).float()
    factors = _powers(scales).repeat_interleave(kind.run, -1)[..., : codes.shape[-1]]
    return (values * factors).to(dtype)


def hadamard(x: Tensor) -> Tensor:
    """The orthogonal Walsh-Hadamard transform. Each level adds and subtracts neighbours."""
    width = x.shape[-1]
    wide = x.float()
    for _ in range(width.bit_length() - 1):
        first = wide[..., 0::2]
        second = wide[..., 1::2]
        wide = torch.cat([first + second, first - second], -1)
    return (wide * width**-0.5).to(x.dtype)
