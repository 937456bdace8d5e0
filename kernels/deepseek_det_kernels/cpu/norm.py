"""RMSNorm. Reduction order: a row's squares are summed in float32 by `row_sum`."""

from torch import Tensor

from .primitives import row_sum


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    root = row_sum(wide * wide).div_(x.shape[-1]).add_(eps).sqrt_()
    return (wide / root).mul_(weight.float()).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total
