"""Hands buckets of weights to an engine in another process, without their leaving the card.

The writer copies them into one buffer, which the reader maps: by CUDA IPC, or as shared memory on
a CPU. Only the buffer's handle and the tensors' places travel, as plain values.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .updates import Pairs, starts_bucket

ALIGNMENT = 512  # as of torch's own allocations


class Place(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int

    def view(self, buffer: Tensor) -> Tensor:
        dtype = getattr(torch, self.dtype)
        end = self.start + math.prod(self.shape) * dtype.itemsize
        return buffer[self.start : end].view(dtype).view(self.shape)


class SharedBucket(NamedTuple):
    handle: tuple[Any, ...] | None  # None if the buffer is that of the previous bucket
    places: list[Place]


class BucketWriter:
    """A bucket that was taken must have been read before the next tensor is written."""

    def __init__(self, device: torch.device, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self._is_shared = False
        self._places: list[Place] = []
        self._size = 0

    def is_full_before(self, name: str, tensor: Tensor) -> bool:
        return starts_bucket(name, tensor, self._size, self._most_bytes)

    def write(self, name: str, tensor: Tensor) -> None:
        dtype = str(tensor.dtype).removeprefix("torch.")
        place = Place(name, dtype, tuple(tensor.shape), self._size)
        self._size += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        if self._size > len(self._buffer):
            size = max(self._size, self._most_bytes)
            larger = self._buffer.new_empty(size + size // 8)  # with room for the last scales
            larger[: place.start] = self._buffer[: place.start]
            self._buffer = larger
            self._is_shared = False
        place.view(self._buffer).copy_(tensor.detach())
        self._places.append(place)

    def take(self) -> SharedBucket:
        handle = None
        if not self._is_shared:
            storage = self._buffer.untyped_storage()
            on_card = self._buffer.is_cuda
            handle = storage._share_cuda_()[1:] if on_card else storage._share_filename_cpu_()
        if self._buffer.is_cuda:
            torch.cuda.synchronize(self._buffer.device)
        bucket = SharedBucket(handle, self._places)
        self._is_shared = True
        self._places = []
        self._size = 0
        return bucket


class BucketReader:
    """`device` is the writer's, as this process numbers it."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device=device)

    def read(self, bucket: SharedBucket) -> Pairs:
        """Return views, which hold their values until the writer goes on."""
        if bucket.handle:
            storage = (
                UntypedStorage._new_shared_cuda(self._buffer.device.index, *bucket.handle)
                if self._buffer.is_cuda
                else UntypedStorage._new_shared_filename_cpu(*bucket.handle)
            )
            self._buffer = self._buffer.new_empty(0).set_(storage)
        return [(place.name, place.view(self._buffer)) for place in bucket.places]

    def close(self) -> None:
        """Unmap the buffer, which the writer cannot free before."""
        self._buffer = self._buffer.new_empty(0)
