"""Several ranks, joined by torch.distributed. Only bytes cross between them, never a sum."""

import json
import logging
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import EngineError
from .parallel import Parallel, Shard
from .rendezvous import STOPPED, Rendezvous

logger = logging.getLogger(__name__)

# A lost rank is the rendezvous's to notice.
# This only has to outlast the slowest rank's download and load.
PATIENCE = timedelta(hours=12)
GLANCE = timedelta(seconds=2)


def _bytes_of(tensor: Tensor) -> Tensor:
    # A lone value keeps any stride.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Group(Parallel):
    """Commands go by Gloo.

    Tensors go by NCCL if every rank has a GPU to itself, and otherwise by Gloo too.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        when_broken: Callable[[], None] | None = None,
    ) -> None:
        self.shard = Shard(rendezvous.rank, rendezvous.args.tp_size)
        self._rendezvous = rendezvous
        self._device = device
        self._nccl: Any = None
        rendezvous.assemble()
        rendezvous.watch(when_broken or self._abort)
        self._gloo: Any = rendezvous.gloo("steps", PATIENCE)
        on_gpu = device.type == "cuda"
        places = self.exchange(
            str(torch.cuda.get_device_properties(device).uuid)
            if on_gpu
            else rendezvous.args.node_rank
        )
        self.neighbours = places.count(places[rendezvous.rank])
        # NCCL refuses two ranks on one card, unless it is told that they are on two hosts.
        seats = self.exchange(f"{places[rendezvous.rank]} {os.environ.get('NCCL_HOSTID', '')}")
        if on_gpu and len(set(seats)) == len(seats):
            self._nccl = self._open_nccl()
            # The first collective makes the communicator, through the store, which has little
            # patience. The ranks are together now; loading will drive them minutes apart.
            self._stacked(self._nccl, torch.zeros(1, device=device))
            torch.cuda.synchronize(device)
        self.capturable = self._nccl is not None

    def _open_nccl(self) -> Any:
        # NCCL reads this once for the whole process,
        # so it is not ours to set beside a distributed trainer.
        if (
            self._rendezvous.args.nnodes == 1
            and "WORLD_SIZE" not in os.environ
            and not dist.is_initialized()
        ):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = PATIENCE
        return dist.ProcessGroupNCCL(
            dist.PrefixStore("nccl", self._rendezvous.store), *self.shard, options
        )

    def _abort(self) -> None:
        """NCCL's kernels would wait for a lost rank for ever."""
        if self._nccl is not None:
            self._nccl.abort()

    def check(self) -> None:
        if self._rendezvous.broken:
            raise EngineError(self._rendezvous.cause("another rank has gone, or does not answer"))

    def _run(self, backend: Any, name: str, *arguments: Any) -> None:
        self.check()
        try:
            work = getattr(backend, name)(*arguments)
            # Gloo's waits cannot be cut short from outside.
            while backend is self._gloo and not work.is_completed():
                try:
                    work.wait(GLANCE)
                except RuntimeError:
                    if self._rendezvous.broken:
                        raise
            work.wait()  # with NCCL it is the stream that waits, not the host
        except RuntimeError as error:
            raise EngineError(
                self._rendezvous.cause(f"the other ranks cannot be reached: {error}")
            ) from None

    def _stacked(self, backend: Any, x: Tensor) -> Tensor:
        out = x.new_empty(self.shard.size, *x.shape)
        self._run(backend, "_allgather_base", _bytes_of(out), _bytes_of(x))
        return out

    def gather(self, x: Tensor) -> Tensor:
        by_rank = (
            self._stacked(self._nccl, x)
            if self._nccl
            else self._stacked(self._gloo, x.cpu()).to(x.device)
        )
        return by_rank.transpose(0, 1).flatten(1)

    def broadcast(self, tensor: Tensor) -> Tensor:
        device = self._device if self._nccl else torch.device("cpu")
        out = (
            tensor.to(device).contiguous()
            if self.shard.rank == 0
            else torch.empty_like(tensor, device=device)
        )
        self._run(self._nccl or self._gloo, "broadcast", [_bytes_of(out)])
        return out

    def exchange(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        longest = int(self._stacked(self._gloo, torch.tensor(len(text))).max())
        return [
            json.loads(row.tobytes())
            for row in self._stacked(self._gloo, _as_tensor(text.ljust(longest))).numpy()
        ]

    def broadcast_bytes(self, data: bytes = b"") -> bytes:
        size = torch.tensor([len(data)])
        self._run(self._gloo, "broadcast", [size])
        if not size:
            return b""
        buffer = _as_tensor(data or bytes(int(size)))
        self._run(self._gloo, "broadcast", [buffer])
        return buffer.numpy().tobytes()

    def close(self, failure: str | None = None) -> None:
        self._rendezvous.dismiss(failure or STOPPED)
