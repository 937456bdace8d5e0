"""Products with a served model's weights.

The kernels may read a weight before the previous kernel has ended, so none may be writing it.
"""

from typing import cast

import torch
from torch import Tensor

from ..launch import has_hopper_kernels
from ..weight_formats import Fp8Weight, Mxfp8Weight, Weight
from .fp8 import fp8_linear
from .matmul import matmul
from .mxfp8 import mxfp8_group_linear, mxfp8_linear


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """A linear layer. With a plain weight, it has the bits of `matmul(x, weight.T, bias)`."""
    if isinstance(weight, Mxfp8Weight) and bias is None and out_dtype is None:
        return mxfp8_linear(x, weight)
    if not isinstance(weight, Tensor):
        if out_dtype is not None or not isinstance(weight, Fp8Weight):
            raise TypeError("this product needs a weight that was dequantized when it was loaded")
        return fp8_linear(x, weight, bias)
    if bias is None and has_hopper_kernels(x.device):
        from ..hopper.few_rows import few_rows_linear, suits_few_rows

        if suits_few_rows(x, weight):
            return few_rows_linear(x, weight, x.new_empty(len(x), len(weight), dtype=out_dtype))
    return matmul(x, weight.T, bias, out_dtype=out_dtype)


def head_product(x: Tensor, matrices: Tensor) -> Tensor:
    """x [tokens, heads, depth] times each head's matrix [heads, depth, width]."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    if has_hopper_kernels(x.device):
        from ..hopper.few_rows import (
            few_heads_product,
            few_rows_linear,
            suits_few_heads,
            suits_few_rows,
        )

        if suits_few_heads(x, matrices):
            return few_heads_product(x, matrices, out)
        if matrices.mT.is_contiguous() and x.is_contiguous() and matrices.shape[2] % 64 == 0:
            stacked = matrices.mT.flatten(0, 1)
            if suits_few_rows(x.flatten(1), stacked):
                return few_rows_linear(x.flatten(1), stacked, out)
    matmul(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out


def group_linear(x: Tensor, weight: Weight) -> Tensor:
    """x [tokens, groups, depth] times each group's weight [groups, width, depth]."""
    if isinstance(weight, Mxfp8Weight):
        return mxfp8_group_linear(x, weight)
    return head_product(x, cast(Tensor, weight).mT)
