"""RMSNorm, with or without a residual, and LayerNorm.

Reduction order: one program per row sums its squares in float32 with `tree_sum`. The residual sum
is rounded before it is normalized, so the fused form equals an addition followed by the plain one.
"""

import triton
import triton.language as tl
from torch import Tensor

from .formats import Mixture
from .launch import launch, power_of_two
from .primitives import await_briefly, await_inputs, mixed, normalized, prefetch, tree_sum


@triton.jit
def _rms_norm_kernel(
    x_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    eps: float,
    x_row: int,
    PICKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    live = columns < WIDTH
    if PDL and row == 0:
        prefetch(weight_ptr + tl.arange(0, 1), WIDTH, (BLOCK + 63) // 64)
    await_briefly(PDL)
    weight = tl.load(weight_ptr + columns, mask=live, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + row * WIDTH + columns, mask=live, other=0.0)
    if mix_ptr is None:
        x = tl.load(x_ptr + row * x_row + columns, mask=live, other=0.0)
    else:
        x = mixed(
            x_ptr, mix_ptr, ids_ptr, shared_ptr, row, row >= 0, columns, WIDTH, PICKS, EXPERTS
        )
    if residual_ptr is not None:
        x = (x.to(tl.float32) + residual.to(tl.float32)).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + row * WIDTH + columns, x, mask=live)
    tl.store(
        out_ptr + row * WIDTH + columns, normalized(x.to(tl.float32), weight, WIDTH, eps), mask=live
    )


@triton.jit
def _layer_norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    columns = tl.arange(0, BLOCK)
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    live = columns < WIDTH
    x = tl.load(x_ptr + cells, live, 0.0).to(tl.float32)
    centred = tl.where(live, x - tree_sum(x) * (1.0 / WIDTH), 0.0)
    scaled = normalized(centred, tl.load(weight_ptr + columns, live, 0.0), WIDTH, eps)
    tl.store(out_ptr + cells, scaled + tl.load(bias_ptr + columns, live, 0.0), live)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """LayerNorm of x [rows, width]. The mean is a `tree_sum` too."""
    rows, width = x.shape
    out = x.new_empty(rows, width)
    block = power_of_two(width, 2)
    launch(
        _layer_norm_kernel,
        (rows,),
        x.contiguous(),
        weight,
        bias,
        out,
        eps,
        width,
        block,
        num_warps=1,
    )
    return out


def _normalize(
    x: Tensor | Mixture,
    residual: Tensor | None,
    total: Tensor | None,
    weight: Tensor,
    eps: float,
    out: Tensor,
) -> Tensor:
    width = out.shape[-1]
    if isinstance(x, Mixture):
        operands = x.operands()
        count, picks = x.weights.shape
        sizes = width, picks, x.experts
    else:
        rows = x.reshape(-1, width)
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        operands = rows, None, None, None
        count = len(rows)
        sizes = rows.stride(0), 0, 0
    block = power_of_two(width, 2)
    launch(
        _rms_norm_kernel,
        (count,),
        *operands,
        residual,
        weight.contiguous(),
        out,
        total,
        eps,
        *sizes,
        width,
        block,
        num_warps=min(max(block // 256, 1), 16),
        maxnreg=64,  # room to load all picks at once
    )
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalize(x, None, None, weight, eps, x.new_empty(x.shape))


def add_rms_norm(
    x: Tensor | Mixture, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum.

    A mixture is summed first, with the bits of `experts.combine`.
    """
    total = residual.new_empty(residual.shape)
    like = x.outputs if isinstance(x, Mixture) else x
    return _normalize(
        x, residual.contiguous(), total, weight, eps, like.new_empty(residual.shape)
    ), total
