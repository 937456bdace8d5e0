"""mm and bmm.

Reduction order: the BLAS's own, for float32 tiles of exactly 16 rows by 64 columns over the whole of K. Every output
comes from a tile of that shape, so it depends on neither the rows nor the columns beside it.
"""

import torch
from torch import Tensor

from ..checks import product_output
from .primitives import padded, steady_bmm

ROWS, COLUMNS = 16, 64
SLAB = 2**21  # elements of b made float32 at a time


def _product(a: Tensor, b: Tensor) -> Tensor:
    """[batch, height, depth] times [batch, depth, width], in float32."""
    (batch, height, depth), width = a.shape, b.shape[2]
    a, column_tiles = padded(a, ROWS), padded(b.mT, COLUMNS).view(-1, COLUMNS, depth)
    across = len(column_tiles) // batch
    bands = []
    for band in a.split(ROWS, 1):
        beside_each = band[:, None].expand(-1, across, -1, -1).reshape(-1, ROWS, depth)
        bands.append(steady_bmm(column_tiles, beside_each.mT).view(batch, -1, ROWS).mT)
    return (torch.cat(bands, 1) if len(bands) > 1 else bands[0])[:, :height, :width]


def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """a @ b + bias for two matrices or two batches of them, with any strides."""
    out = product_output(a, b, bias, out, out_dtype)
    if not (out.numel() and a.shape[-1]):
        return out.zero_() if bias is None else out.copy_(bias)
    a, b, target = (a, b, out) if a.dim() == 3 else (a[None], b[None], out[None])
    step = max(SLAB // (len(b) * b.shape[1] * COLUMNS), torch.get_num_threads()) * COLUMNS
    for left in range(0, b.shape[2], step):
        total = _product(a, b[:, :, left : left + step])
        target[:, :, left : left + step] = total if bias is None else total + bias[left : left + step].float()
    return out
