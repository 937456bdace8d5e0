"""RMSNorm and LayerNorm. Reduction order: a row's sums are `row_sum`s in float32."""

from collections.abc import Callable

from torch import Tensor

from .primitives import row_sum

RmsNorm = Callable[[Tensor, Tensor, float], Tensor]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    root = row_sum(wide * wide).div_(x.shape[-1]).add_(eps).sqrt_()
    return (wide / root).mul_(weight.float()).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    wide = x.float()
    centred = wide - row_sum(wide) / x.shape[-1]
    return rms_norm(centred, weight, eps).add_(bias).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total
