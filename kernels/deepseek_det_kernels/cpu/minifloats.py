"""Rounding to E4M3 and E2M1, in runs that share a scale. Ties go to the even code."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..compressed_format import E4M3, KeyRows, Minifloat


def _powers(exponents: Tensor) -> Tensor:
    """The powers of two that have these biased exponents."""
    return (exponents.int() << 23).view(torch.float32)


def _from_fp8(codes: Tensor) -> Tensor:
    return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()


def _sign_bit(kind: Minifloat) -> int:
    return 8 // kind.codes_per_byte - 1


def _nearest_codes(sizes: Tensor, kind: Minifloat) -> Tensor:
    sizes = sizes.clamp(max=kind.largest)
    # Adding this power of two pushes the unwanted bits out of a float32.
    exponents = (sizes.view(torch.int32) >> 23).clamp_(127 + kind.least_exponent, 200)
    pusher = _powers(exponents + 23 - kind.mantissa_bits)
    steps = (sizes + pusher).view(torch.int32) - pusher.view(torch.int32)
    codes = steps + (exponents - 127 - kind.least_exponent << kind.mantissa_bits)
    return codes & (1 << _sign_bit(kind)) - 1


def encode(x: Tensor, kind: Minifloat) -> tuple[Tensor, Tensor]:
    """A uint8 code for each value, and the byte of each run's scale."""
    width = x.shape[-1]
    runs = pad(x.float(), (0, -width % kind.run)).unflatten(-1, (-1, kind.run))
    peaks = runs.abs().amax(-1, keepdim=True).clamp_(min=kind.least_peak)
    if kind.has_fp8_scales:
        scales = _nearest_codes(peaks / kind.largest, E4M3)
        sizes = runs.abs() / _from_fp8(scales)
    else:
        scales = ((peaks * (1 / kind.largest)).view(torch.int32) + 0x7FFFFF >> 23).clamp_(1, 253)
        sizes = runs.abs() * _powers(254 - scales)
    codes = _nearest_codes(sizes, kind) | (runs < 0).int() << _sign_bit(kind)
    return codes.flatten(-2)[..., :width].to(torch.uint8), scales[..., 0].to(torch.uint8)


def decode(codes: Tensor, scales: Tensor, kind: Minifloat, dtype: torch.dtype) -> Tensor:
    if kind.codes_per_byte == 2:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
        values = torch.cat([sizes, -sizes])[codes.long()]
    else:
        values = _from_fp8(codes)
    factors = _from_fp8(scales) if kind.has_fp8_scales else _powers(scales)
    return (values * factors.repeat_interleave(kind.run, -1)[..., : codes.shape[-1]]).to(dtype)


def write_keys(keys: KeyRows, rows: Tensor, x: Tensor) -> None:
    coded = x[:, : keys.coded_dim]
    if keys.rotary is not None:
        keys.rotary[rows] = x[:, keys.coded_dim :]
    if keys.rounding and keys.scales is not None:
        coded, scales = encode(coded, keys.rounding)
        keys.scales[rows, : scales.shape[1]] = scales
        if keys.rounding.codes_per_byte == 2:
            coded = coded[:, 0::2] | coded[:, 1::2] << 4
    keys.codes[rows] = coded


def read_keys(keys: KeyRows, rows: Tensor, dtype: torch.dtype) -> Tensor:
    coded = keys.codes[rows]
    if keys.rounding and keys.scales is not None:
        if keys.rounding.codes_per_byte == 2:
            coded = torch.stack([coded & 15, coded >> 4], -1).flatten(-2)
        coded = decode(coded, keys.scales[rows], keys.rounding, dtype)
    return coded if keys.rotary is None else torch.cat([coded, keys.rotary[rows]], 1)


def hadamard(x: Tensor) -> Tensor:
    """The orthogonal Walsh-Hadamard transform. Each level adds and subtracts neighbours."""
    width = x.shape[-1]
    wide = x.float()
    for _ in range(width.bit_length() - 1):
        first = wide[..., 0::2]
        second = wide[..., 1::2]
        wide = torch.cat([first + second, first - second], -1)
    return (wide * width**-0.5).to(x.dtype)
