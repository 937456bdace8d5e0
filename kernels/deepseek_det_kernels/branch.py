"""Lets a CUDA graph run independent kernels side by side. It moves no bit.

A small step is a chain of kernels that each leave most of the GPU idle.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_side_stream = functools.cache(torch.cuda.Stream)


class Branch:
    """Outside a capture its blocks run in turn, as changing streams would cost the host more."""

    def __init__(self, device: torch.device, is_allowed: bool = True) -> None:
        self._device = device
        self._forks = (
            is_allowed and device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        )
        self._open: torch.cuda.Stream | None = None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """The block's kernels follow all earlier ones, but later ones do not wait for them.

        Keep the tensors that they read until `join`, or the allocator may hand them out again.
        """
        if self._forks:
            self._open = _side_stream(self._device)
            self._open.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._open):
                yield
        else:
            yield

    def join(self) -> None:
        """Let later kernels wait for those that were set aside."""
        if self._open:
            torch.cuda.current_stream(self._device).wait_stream(self._open)
            self._open = None
