"""Copies between host and device that never wait for the device."""

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 4  # words; kernels are compiled for addresses that are multiples of 16


class Uploader:
    """Sends several arrays in one copy. Integers arrive as int32 and floats as float32.

    With a `buffer`, the arrays land there one after another,
    so that equal shapes give equal addresses.
    """

    def __init__(self, device: torch.device, buffer: Tensor | None = None) -> None:
        self.device = device
        self.buffer = buffer
        self._used = 0
        self._is_gpu = device.type == "cuda"

    def __call__(self, *arrays: np.ndarray) -> list[Tensor]:
        # A decode step makes several of these calls, and each of torch's operations shows in it.
        sizes = [size for array in arrays for size in (array.size, -array.size % ALIGNMENT)]
        total = sum(sizes)
        staged = torch.empty(total, dtype=torch.int32, pin_memory=self._is_gpu)
        if self.buffer is None:
            target = torch.empty(total, dtype=torch.int32, device=self.device)
        else:
            target = self.buffer[self._used : self._used + total]
            self._used += total
        words = staged.numpy()
        start = 0
        tensors = []
        for array, tensor in zip(arrays, target.split_with_sizes(sizes)[::2], strict=True):
            place = words[start : start + array.size]
            if array.dtype.kind == "f":
                place = place.view(np.float32)
                tensor = tensor.view(torch.float32)
            place[:] = array.ravel()
            tensors.append(tensor if array.ndim == 1 else tensor.view(array.shape))
            start += array.size + -array.size % ALIGNMENT
        target.copy_(staged, non_blocking=True)
        return tensors


def download(tensor: Tensor) -> np.ndarray:
    """A host copy, valid once the device has reached this point."""
    return tensor.to("cpu", non_blocking=True).numpy()
