"""Host memory for tables that are too large for a GPU, which reads them where they lie."""

import math
import os
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..distributed.parallel import Parallel
from ..errors import StartupError

GIB = 2**30
PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


def _pin(memory: Tensor) -> None:
    """Pin it in one piece, as only then are its addresses on the GPU consecutive too."""
    runtime = torch.cuda.cudart()
    status = runtime.cudaHostRegister(memory.data_ptr(), len(memory), PORTABLE_AND_MAPPED)
    if int(status):
        raise StartupError(
            f"cannot pin {len(memory) / GIB:.1f} GiB of host memory for Engram's tables: "
            f"{runtime.cudaGetErrorString(status)}"
        )
    unpin = weakref.finalize(
        memory.untyped_storage(), runtime.cudaHostUnregister, memory.data_ptr()
    )
    unpin.atexit = False


@dataclass
class HostMemory:
    """Allocates one copy for each machine. Every rank makes the same calls in the same order."""

    parallel: Parallel = field(default_factory=Parallel)
    machines: int = 1
    total_bytes: int = 0

    @property
    def neighbours(self) -> range:
        """The ranks of this machine."""
        rank = self.parallel.world.rank
        count = self.parallel.world.size // self.machines
        return range(rank - rank % count, rank - rank % count + count)

    def own(self, rows: int) -> range:
        """The rows of a table that this rank fills."""
        index = self.neighbours.index(self.parallel.world.rank)
        count = len(self.neighbours)
        return range(rows * index // count, rows * (index + 1) // count)

    def _mapped(self, size: int) -> Tensor:
        """Memory without a name in any folder, which so ends with the last process that maps it."""
        if not hasattr(os, "memfd_create"):
            if len(self.neighbours) > 1:
                raise StartupError("ranks can share Engram's tables only on Linux")
            return torch.empty(size, dtype=torch.uint8)
        with open(os.memfd_create("engram"), "rb") as own:
            paths = self.parallel.exchange(f"/proc/{os.getpid()}/fd/{own.fileno()}")
            path = paths[self.neighbours.start]
            memory = torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
            self.parallel.barrier()  # the first rank's file stays open until all have mapped it
        return memory

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """An unfilled tensor on the host, which kernels on `device` can read."""
        size = math.prod(shape) * dtype.itemsize
        self.total_bytes += size
        if device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=device)
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if self.total_bytes > installed:
            raise StartupError(
                f"Engram's tables need at least {self.total_bytes / GIB:.1f} GiB of host memory, "
                f"and this machine has {installed / GIB:.1f}"
            )
        memory = self._mapped(size)
        if device.type == "cuda":
            _pin(memory)
        return memory.view(dtype).view(shape)
