"""Hands buckets of weights to an engine in another process, without their leaving the card.

The writer puts them into one buffer, which the reader maps: by CUDA IPC, or as shared memory on a
CPU. Only the buffer's handle and the tensors' places travel, as plain values. The buffer has two
halves, so the writer fills one while the engine reads the other.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .quantized.quantizer import Unfilled
from .updates import Pairs, starts_bucket

ALIGNMENT = 512  # as of torch's own allocations


class Place(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int


class SharedBucket(NamedTuple):
    handle: tuple[Any, ...]
    places: list[Place]


Wait = Callable[[], object]  # returns when the engine has read a bucket, and raises its refusal


class _Sent(NamedTuple):
    start: int
    end: int
    wait: Wait


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _with_room_for_scales(size: int) -> int:
    return _aligned(size + size // 8)


class _Buffer:
    def __init__(self, memory: Tensor, handle: tuple[Any, ...] = ()) -> None:
        self.memory = memory
        self.handle = handle
        self._by_dtype: dict[str, Tensor] = {}

    def view(self, place: Place) -> Tensor:
        if place.dtype not in self._by_dtype:
            self._by_dtype[place.dtype] = self.memory.view(getattr(torch, place.dtype))
        typed = self._by_dtype[place.dtype]
        strides = [math.prod(place.shape[dim + 1 :]) for dim in range(len(place.shape))]
        return typed.as_strided(place.shape, strides, place.start // typed.itemsize)


def _shared_buffer(size: int, device: torch.device) -> _Buffer:
    if device.type == "cuda":
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        return _Buffer(memory, memory.untyped_storage()._share_cuda_()[1:])
    storage = UntypedStorage._new_using_filename_cpu(size)
    return _Buffer(torch.empty(0, dtype=torch.uint8).set_(storage), storage._share_filename_cpu_())


class BucketWriter:
    """Writes one update. `send` starts the engine's reading of a bucket, and does not wait."""

    def __init__(
        self, device: torch.device, most_bytes: int, send: Callable[[SharedBucket], Wait]
    ) -> None:
        self._most_bytes = most_bytes
        self._half = _with_room_for_scales(most_bytes)
        self._send = send
        self._buffer = _Buffer(torch.empty(0, dtype=torch.uint8, device=device))
        self._sent: deque[_Sent] = deque()
        self._places: list[Place] = []
        self._start = 0  # of the open bucket
        self._end = 0
        self._allocated: set[str] = set()  # the names that are yet to come to `write`

    def allocate(self, tensors: Sequence[Unfilled]) -> list[Tensor]:
        """Return these tensors' places, for the caller to fill before it goes on to others."""
        self._allocated.update(tensor.name for tensor in tensors)
        return self._place(tensors)

    def write(self, name: str, tensor: Tensor) -> None:
        """Copy the tensor in, unless it came from `allocate`."""
        if name in self._allocated:
            self._allocated.remove(name)
        else:
            (view,) = self._place([Unfilled(name, tensor.dtype, tuple(tensor.shape))])
            view.copy_(tensor.detach())

    def finish(self) -> None:
        """Send the last bucket, and wait until the engine has read them all."""
        self._send_bucket()
        self._wait_for_all()

    @property
    def _size(self) -> int:
        return self._buffer.memory.numel()

    def _place(self, tensors: Sequence[Unfilled]) -> list[Tensor]:
        sizes = [_aligned(math.prod(shape) * dtype.itemsize) for _, dtype, shape in tensors]
        if starts_bucket(tensors[0].name, sum(sizes), self._end - self._start, self._most_bytes):
            self._send_bucket()
        self._make_room(sum(sizes))
        for (name, dtype, shape), size in zip(tensors, sizes, strict=True):
            self._places.append(Place(name, str(dtype).removeprefix("torch."), shape, self._end))
            self._end += size
        return [self._buffer.view(place) for place in self._places[-len(tensors) :]]

    def _send_bucket(self) -> None:
        if self._buffer.memory.is_cuda:
            torch.cuda.synchronize(self._buffer.memory.device)
        wait = self._send(SharedBucket(self._buffer.handle, self._places))
        self._sent.append(_Sent(self._start, self._end, wait))
        self._places = []
        second = max(self._end, self._half)
        self._start = second if self._start == 0 and second + self._half <= self._size else 0
        self._end = self._start

    def _make_room(self, size: int) -> None:
        """A tensor that is larger than a bucket may take both halves, or a larger buffer."""
        if not self._places and self._start + _with_room_for_scales(size) > self._size:
            self._start = 0
            self._end = 0
        if self._end + size <= self._size:
            self._wait_for(self._end, self._end + size)
            return
        self._wait_for_all()
        written = self._buffer.memory[self._start : self._end]
        needed = max(_with_room_for_scales(self._end + size), 2 * self._half)
        self._buffer = _shared_buffer(needed, written.device)
        if self._places:
            self._buffer.memory[self._start : self._end] = written

    def _wait_for(self, start: int, end: int) -> None:
        """Wait until the engine has no more use for these bytes."""
        while any(sent.start < end and start < sent.end for sent in self._sent):
            self._sent.popleft().wait()

    def _wait_for_all(self) -> None:
        while self._sent:
            self._sent.popleft().wait()


class BucketReader:
    """`device` is the writer's, as this process numbers it."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = _Buffer(torch.empty(0, dtype=torch.uint8, device=device))

    def read(self, bucket: SharedBucket) -> Pairs:
        """Return views, which hold their values until the writer is told that they were read."""
        memory = self._buffer.memory
        if bucket.handle != self._buffer.handle:
            storage = (
                UntypedStorage._new_shared_cuda(memory.device.index, *bucket.handle)
                if memory.is_cuda
                else UntypedStorage._new_shared_filename_cpu(*bucket.handle)
            )
            self._buffer = _Buffer(memory.new_empty(0).set_(storage), bucket.handle)
        return [(place.name, self._buffer.view(place)) for place in bucket.places]

    def close(self) -> None:
        """Unmap the buffer, which the writer cannot free before."""
        self._buffer = _Buffer(self._buffer.memory.new_empty(0))
