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

    def __call__(self, *arrays: np.ndarray) -> list[Tensor]:
        sizes = [-(-array.size // ALIGNMENT) * ALIGNMENT for array in arrays]
        staged = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=self.device.type == "cuda")
        if self.buffer is None:
            target = torch.empty_like(staged, device=self.device, pin_memory=False)
        else:
            target = self.buffer[self._used : self._used + len(staged)]
            self._used += len(staged)
        words = staged.numpy()
        start = 0
        tensors = []
        for array, size in zip(arrays, sizes, strict=True):
            place = slice(start, start + array.size)
            is_float = array.dtype.kind == "f"
            words[place].view(np.float32 if is_float else np.int32)[:] = array.ravel()
            tensors.append(
                (target[place].view(torch.float32) if is_float else target[place]).view(array.shape)
            )
            start += size
        target.copy_(staged, non_blocking=True)
        return tensors


def download(tensor: Tensor) -> np.ndarray:
    """A host copy, valid once the device has reached this point."""
    return tensor.to("cpu", non_blocking=True).numpy()
