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
        from ..hopper.few_rows import few_heads_product, suits_few_heads

        if suits_few_heads(x, matrices):
            return few_heads_product(x, matrices, out)
    matmul(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
