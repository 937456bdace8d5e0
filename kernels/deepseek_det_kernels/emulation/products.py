"""Products with weights in every format.

Reduction order: `tensor_core.py`'s, along K from 0, and then the bias. With FP8 in blocks each run
of 128 is summed by itself, and joins the total by one fused multiply-add. With DeepSeek's FP4,
weight 32 a + 2 b + c of every 128 comes in place 8 b + 2 a + c.
"""

from functools import singledispatch
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..checks import product_output
from ..weight_formats import (
    FP8_BLOCK,
    FP8_MAX,
    Fp4Weight,
    Fp8Weight,
    Weight,
    as_tensor,
    map_tensors,
)
from .special import fused
from .tensor_core import dot

SLAB = 2**25  # weights that are widened to float32 at a time
FP4_SHORTFALL = 2.0**32  # in bfloat16, FP4 weights are widened to values this much too small


@singledispatch
def _product(weight: Any, x: Tensor) -> Tensor:
    """The float32 product of x [rows, depth] and a matrix [width, depth]."""
    slabs = as_tensor(weight, x.dtype).split(max(SLAB // max(x.shape[1], 1), 1))
    return torch.cat([dot(x, slab.T) for slab in slabs], 1)


def _quantized(x: Tensor, power_of_two_scales: bool) -> tuple[Tensor, Tensor]:
    """x as E4M3 runs [rows, runs, 128], and their scales."""
    runs = pad(x.float(), (0, -x.shape[1] % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    scales = runs.abs().amax(2, keepdim=True).clamp(min=1e-10) / torch.tensor([FP8_MAX])
    if power_of_two_scales:
        scales = (scales.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
    return (runs / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scales


@_product.register
def _fp8_product(weight: Fp8Weight, x: Tensor) -> Tensor:
    runs, x_scales = _quantized(x, weight.power_of_two_scales)
    scales = weight.scales.repeat_interleave(weight.block_rows, 0)[: weight.shape[0]]
    total = torch.zeros(len(x), weight.shape[0])
    for run, values in enumerate(weight.values.split(FP8_BLOCK, 1)):
        product = dot(runs[:, run, : values.shape[1]], values.T)
        total = fused(product, x_scales[:, run] * scales[:, run], total)
    return total


def _in_fp4_order(rows: Tensor) -> Tensor:
    return rows.unflatten(1, (-1, 4, 16, 2)).transpose(2, 3).flatten(1)


@_product.register
def _fp4_product(weight: Fp4Weight, x: Tensor) -> Tensor:
    shortfall = FP4_SHORTFALL if x.dtype == torch.bfloat16 else 1.0
    widened = (weight.dequantized(torch.float32) / shortfall).to(x.dtype)
    return _product(_in_fp4_order(widened), _in_fp4_order(x)) * shortfall


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    total = _product(weight, x)
    return (total if bias is None else total + bias).to(out_dtype or x.dtype)


def group_linear(x: Tensor, weight: Weight) -> Tensor:
    """x [tokens, groups, depth] times each group's weight [groups, width, depth]."""
    matrices = (map_tensors(weight, itemgetter(at)) for at in range(x.shape[1]))
    return torch.stack(list(map(linear, x.unbind(1), matrices)), 1)


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out = product_output(a, b, bias, out, out_dtype)
    total = dot(a, b)
    return out.copy_(total if bias is None else total + bias)
