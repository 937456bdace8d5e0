"""Building blocks with a fixed order of summing."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# Taken at import: a program that routes torch's bmm to these kernels must not send them back to
# themselves.
_STOCK_BMM = torch.library.get_kernel("aten::bmm", "CPU")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def tree_sum(x: Tensor) -> Tensor:
    """Sum the last dimension by adding its halves, level by level. The dimension is kept."""
    width = x.shape[-1]
    if width & (width - 1):
        x = pad(x, (0, (1 << width.bit_length()) - width))
    while x.shape[-1] > 1:
        x = torch.add(*x.chunk(2, -1))
    return x


def row_sum(x: Tensor) -> Tensor:
    """The same in fewer calls. torch sums a dense row by its length alone,
    unless it is very short or very long.
    """
    return x.contiguous().sum(-1, keepdim=True) if 64 <= x.shape[-1] <= 16384 else tree_sum(x)


def steady_bmm(a: Tensor, b: Tensor) -> Tensor:
    """bmm in which every thread has a whole product to itself:
    given fewer, the BLAS splits them along K.
    """
    count = a.shape[0]
    enough = max(torch.get_num_threads(), 2)
    if count >= enough:
        return _STOCK_BMM.call_boxed(_CPU_KEYS, a, b)
    return _STOCK_BMM.call_boxed(_CPU_KEYS, _lengthened(a, enough), _lengthened(b, enough))[:count]


def _lengthened(batch: Tensor, count: int) -> Tensor:
    """More matrices in the same memory layout, since the layout picks the BLAS routine."""
    if len(batch) == 1 or batch.stride(0) == 0:
        return batch[:1].expand(count, -1, -1)
    if batch.stride(2) != 1:
        return _lengthened(batch.mT, count).mT
    return pad(batch, (0, 0, 0, 0, 0, count - len(batch)))
