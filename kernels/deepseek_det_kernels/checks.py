"""Argument checks that a Triton kernel and its CPU mirror share."""

import torch
from torch import Tensor


def product_output(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    """Check the operands of a (batched) product, and return where it goes."""
    if (
        a.dim() not in (2, 3)
        or a.dim() != b.dim()
        or a.shape[:-2] != b.shape[:-2]
        or a.shape[-1] != b.shape[-2]
    ):
        raise ValueError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if a.dtype != b.dtype or a.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(
            f"operands must both be bfloat16, float16 or float32, not {a.dtype} and {b.dtype}"
        )
    shape = (*a.shape[:-1], b.shape[-1])
    if bias is not None and bias.shape != shape[-1:]:
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}, but the product has {shape[-1]} columns"
        )
    if out is None:
        return a.new_empty(shape, dtype=dtype)
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the product has {shape}")
    return out
