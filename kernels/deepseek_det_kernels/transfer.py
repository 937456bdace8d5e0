"""Copies between host and device that never wait for the device."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 4  # words; kernels are compiled for addresses that are multiples of 16


class _Places(NamedTuple):
    """Where one copy's arrays land."""

    whole: Tensor
    tensors: list[Tensor]
    starts: list[int]


class Uploader:
    """Sends several arrays in one copy. Integers arrive as int32 and floats as float32."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_gpu = device.type == "cuda"

    def _room(self, words: int) -> Tensor:
        return torch.empty(words, dtype=torch.int32, device=self.device)

    def _places(self, arrays: Sequence[np.ndarray]) -> _Places:
        sizes = [size for array in arrays for size in (array.size, -array.size % ALIGNMENT)]
        whole = self._room(sum(sizes))
        tensors = []
        for array, tensor in zip(arrays, whole.split_with_sizes(sizes)[::2], strict=True):
            if array.dtype.kind == "f":
                tensor = tensor.view(torch.float32)
            tensors.append(tensor if array.ndim == 1 else tensor.view(array.shape))
        return _Places(whole, tensors, [*accumulate(sizes, initial=0)][:-1:2])

    def __call__(self, *arrays: np.ndarray) -> list[Tensor]:
        whole, tensors, starts = self._places(arrays)
        staged = torch.empty(whole.numel(), dtype=torch.int32, pin_memory=self._is_gpu)
        words = staged.numpy()
        for array, start in zip(arrays, starts, strict=True):
            own = words.view(np.float32) if array.dtype.kind == "f" else words
            own[start : start + array.size] = array.ravel()
        whole.copy_(staged, non_blocking=True)
        return tensors.copy()


class GraphUploader(Uploader):
    """Fills one buffer from its start, so that equal shapes give equal addresses.

    The views are kept, as making them is a tenth of the host's time for a decode step.
    """

    def __init__(self, device: torch.device, words: int) -> None:
        super().__init__(device)
        self._buffer = torch.zeros(words, dtype=torch.int32, device=device)
        self._used = 0
        self._known: dict[tuple[object, ...], _Places] = {}

    def rewound(self) -> Self:
        self._used = 0
        return self

    def _room(self, words: int) -> Tensor:
        return self._buffer[self._used : self._used + words]

    def _places(self, arrays: Sequence[np.ndarray]) -> _Places:
        key = self._used, *[(array.shape, array.dtype.kind) for array in arrays]
        if (places := self._known.get(key)) is None:
            places = self._known[key] = super()._places(arrays)
        self._used += places.whole.numel()
        return places


def download(tensor: Tensor) -> np.ndarray:
    """A host copy, valid once the device has reached this point."""
    return tensor.to("cpu", non_blocking=True).numpy()
