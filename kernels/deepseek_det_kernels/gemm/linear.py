"""A linear layer whose weight is at rest: no kernel in flight is writing it."""

import torch
from torch import Tensor

from ..launch import has_hopper_kernels
from .matmul import matmul


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """The bits of `matmul(x, weight.T, bias)`."""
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
