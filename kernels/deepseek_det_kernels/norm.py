"""RMSNorm, with or without a residual.

Reduction order: one program per row sums its squares in float32 with `tree_sum`. The residual sum is rounded before
it is normalized, so the fused form equals an addition followed by the plain one.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, power_of_two
from .primitives import await_inputs, normalized


@triton.jit
def _rms_norm_kernel(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor, out_ptr: tl.tensor, sum_ptr: tl.tensor,
    x_row: int, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    live = columns < WIDTH
    x = tl.load(x_ptr + row * x_row + columns, mask=live, other=0.0)
    weight = tl.load(weight_ptr + columns, mask=live, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + row * WIDTH + columns, mask=live, other=0.0)
        x = (x.to(tl.float32) + residual.to(tl.float32)).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + row * WIDTH + columns, x, mask=live)
    tl.store(out_ptr + row * WIDTH + columns, normalized(x.to(tl.float32), weight, WIDTH, eps), mask=live)


def _normalize(x: Tensor, residual: Tensor | None, total: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    width = x.shape[-1]
    rows = x.reshape(-1, width)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    out, block = x.new_empty(x.shape), power_of_two(width, 2)
    launch(
        _rms_norm_kernel, (len(rows),), rows, residual, weight.contiguous(), out, total, rows.stride(0), eps, width,
        block, num_warps=min(max(block // 512, 1), 8),
    )  # fmt: skip
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalize(x, None, None, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum."""
    total = residual.new_empty(residual.shape)
    return _normalize(x, residual.contiguous(), total, weight, eps), total
