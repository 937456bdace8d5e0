"""RMSNorm. Reduction order: a row's squares are summed in float32 by `tree_sum`."""

from torch import Tensor

from .primitives import tree_sum


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide / (tree_sum(wide * wide) / x.shape[-1] + eps).sqrt() * weight.float()).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total
