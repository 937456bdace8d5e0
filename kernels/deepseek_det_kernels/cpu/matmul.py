"""mm and bmm.

An output depends on neither the rows nor the columns beside it, nor on the number of threads.

Reduction order, by `library`:
- oneDNN: its own, which follows K alone in the shapes that it is given here. It multiplies bfloat16
as it is if the CPU can and the result is a plain bfloat16 product; all else is widened to float32.
- BLAS: its own, for float32 tiles of exactly 16 rows by 64 columns.
In float32 either takes 16,384 of K at a time, and those sums are added from left to right.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..checks import product_output
from .library import library, require_true_float32
from .primitives import steady_bmm

ROWS = 16
COLUMNS = 64
DEPTH = 16384  # oneDNN shares a much longer sum among threads
BAND = 512  # rows at a time; oneDNN compiles a kernel for each shape
SLAB = 2**21  # elements of b made float32 at a time


def _dense(x: Tensor, dtype: torch.dtype, rows: int) -> Tensor:
    """Lay x out row by row, with zero rows up to a multiple of `rows`."""
    if x.dtype != dtype or not x.is_contiguous():
        x = x.to(dtype, memory_format=torch.contiguous_format, copy=True)
    return pad(x, (0, 0, 0, -x.shape[0] % rows)) if x.shape[0] % rows else x


def _onednn(x: Tensor, y: Tensor) -> Tensor:
    """x @ y.T. Neither may be a single row, for which oneDNN has another order."""
    return torch.ops.mkldnn._linear_pointwise.default(x, y, None, "none", [], "")


def _float32_product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, with spare rows and columns.

    The weight goes first, where neither library repacks it.
    """
    x = _dense(x, torch.float32, ROWS)
    if library() != "BLAS":
        return _onednn(_dense(weight, torch.float32, 2), x).T
    tiles = _dense(weight, torch.float32, COLUMNS).unflatten(0, (-1, COLUMNS))
    return torch.cat(
        [
            steady_bmm(tiles, rows.T.expand(len(tiles), -1, -1)).flatten(0, 1).T
            for rows in x.split(ROWS)
        ]
    )


def _bfloat16_product(x: Tensor, weight: Tensor) -> Tensor:
    total = _onednn(_dense(x, x.dtype, ROWS), _dense(weight, x.dtype, 2))
    return (
        total
        if total.shape == (x.shape[0], weight.shape[0])
        else total[: x.shape[0], : weight.shape[0]]
    )


def _stays_bfloat16(x: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> bool:
    return x.dtype == out_dtype == torch.bfloat16 and bias is None and library() == "oneDNN-bf16"


def _is_one_unpadded_band(a: Tensor, b: Tensor) -> bool:
    """Whether oneDNN's own result can be returned, which spares a small product its copy."""
    if not (
        a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0] and a.dtype == b.dtype and b.numel()
    ):
        return False
    return 0 < a.shape[0] <= BAND and a.shape[0] % ROWS == b.shape[1] % 2 == 0


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    height, depth = x.shape
    width = weight.shape[0]
    if height > BAND:
        for band, target in zip(x.split(BAND), out.split(BAND), strict=True):
            _multiply(band, weight, bias, target)
    elif _stays_bfloat16(x, bias, out.dtype):
        out.copy_(_bfloat16_product(x, weight))
    else:
        require_true_float32()
        x = x.float()
        step = max(SLAB // (depth * COLUMNS), torch.get_num_threads()) * COLUMNS
        for left in range(0, width, step):
            part = weight[left : left + step]
            total = _float32_product(x[:, :DEPTH], part[:, :DEPTH])
            for start in range(DEPTH, depth, DEPTH):
                total += _float32_product(
                    x[:, start : start + DEPTH], part[:, start : start + DEPTH]
                )
            total = total[:height, : part.shape[0]]
            out[:, left : left + step] = (
                total if bias is None else total + bias[left : left + step].float()
            )


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """a @ b + bias for two matrices or two batches of them, with any strides."""
    if (
        out is None
        and _stays_bfloat16(a, bias, out_dtype or a.dtype)
        and _is_one_unpadded_band(a, b)
    ):
        return _bfloat16_product(a, b.t())
    out = product_output(a, b, bias, out, out_dtype)
    if not (out.numel() and a.shape[-1]):
        return out.zero_() if bias is None else out.copy_(bias)
    for x, weight, target in zip(a, b.mT, out, strict=True) if a.dim() == 3 else [(a, b.t(), out)]:
        _multiply(x, weight, bias, target)
    return out
