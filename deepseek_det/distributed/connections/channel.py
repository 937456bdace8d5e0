"""The collectives of one set of ranks, over Gloo or NCCL. They move bytes, and add nothing."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import EngineError
from .rendezvous import Rendezvous

GLANCE = timedelta(seconds=2)


def _bytes_of(tensor: Tensor) -> Tensor:
    # `contiguous` leaves a single value with any stride, which `view` would refuse.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


class Channel:
    def __init__(self, rendezvous: Rendezvous, backend: Any, on_call: Callable[[], None]) -> None:
        self._on_call = on_call
        self._rendezvous = rendezvous
        self._backend = backend
        self.size = backend.size()
        self.is_nccl = not isinstance(backend, dist.ProcessGroupGloo)

    def abort(self) -> None:
        """Stop NCCL's kernels, which would wait for a lost rank for ever."""
        self._backend.abort()

    def _outlive(self, work: Any) -> None:
        """Keep this channel until the abandoned work ends. Freeing it would wait for that."""
        while not work.is_completed():
            time.sleep(GLANCE.total_seconds())

    def _run(self, name: str, *arguments: Any) -> None:
        rendezvous = self._rendezvous
        rendezvous.check()
        self._on_call()
        try:
            work = getattr(self._backend, name)(*arguments)
            # Gloo's waits cannot be cut short from outside.
            while not (self.is_nccl or work.is_completed()):
                try:
                    work.wait(GLANCE)
                except RuntimeError:
                    if rendezvous.broken:
                        threading.Thread(target=self._outlive, args=[work], daemon=True).start()
                        raise
            work.wait()  # with NCCL it is the stream that waits, not the host
        except RuntimeError as error:
            raise EngineError(
                rendezvous.cause(f"the other ranks cannot be reached: {error}")
            ) from None

    def stacked(self, x: Tensor) -> Tensor:
        """Gather every rank's x, which has the same shape on all, along a new first dimension."""
        out = x.new_empty(self.size, *x.shape)
        self._run("_allgather_base", _bytes_of(out), _bytes_of(x))
        return out

    def broadcast(self, x: Tensor) -> None:
        """Fill the contiguous x with the first rank's."""
        self._run("broadcast", [_bytes_of(x)])

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank its run of x's elements. The runs that arrive are joined, in one row."""
        out = x.new_empty(sum(received))
        in_bytes = [[count * x.itemsize for count in counts] for counts in (received, sent)]
        self._run("alltoall_base", _bytes_of(out), _bytes_of(x), *in_bytes, dist.AllToAllOptions())
        return out
