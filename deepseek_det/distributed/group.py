"""Several ranks, joined by torch.distributed. Only bytes cross between them, never a sum."""

import json
import logging
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .channel import Channel
from .layout import Layout, Shard
from .rendezvous import STOPPED, Rendezvous
from .sharded import Sharded
from .watchdog import Watchdog

logger = logging.getLogger(__name__)

# A lost rank is the rendezvous's to notice.
# This only has to outlast the slowest rank's download and load.
PATIENCE = timedelta(hours=12)


def _as_tensor(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Group(Sharded):
    """Commands go by Gloo. Tensors go by NCCL between GPUs, and by Gloo between CPUs."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        when_broken: Callable[[], None] | None = None,
    ) -> None:
        args = rendezvous.args
        rank = rendezvous.rank
        layout = Layout.of(args)
        self.world = Shard(rank, layout.tp)
        self._rendezvous = rendezvous
        self._device = device
        self._channels: dict[int, Channel] = {}  # for tensors, by their number of ranks
        self._watchdog = Watchdog(self.world, args.watchdog_timeout)
        rendezvous.assemble()
        rendezvous.watch(self._watchdog, when_broken or self._abort)
        self._host = Channel(rendezvous, rendezvous.gloo("steps", PATIENCE, self.world))
        self._watchdog.channels.append(self._host)
        on_gpu = device.type == "cuda"
        place = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else args.node_rank
        places = self.exchange(place)
        self.neighbours = places.count(place)
        if on_gpu:
            self._configure_nccl(shares_cards=len(set(places)) < len(places))
        super().__init__(layout, rank, self._open)
        self._all = self._channels[layout.tp]
        self._watchdog.channels.append(self._all)

    def _configure_nccl(self, shares_cards: bool) -> None:
        # NCCL reads these once for the whole process,
        # so they are not ours to set beside a distributed trainer.
        is_alone = "WORLD_SIZE" not in os.environ and not dist.is_initialized()
        if self._rendezvous.args.nnodes == 1 and is_alone:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if not shares_cards:
            return
        logger.warning("Ranks share a GPU, so NCCL joins them by sockets; this only checks bits")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        # NCCL refuses two ranks on one card, unless it takes them for two hosts.
        if self.world.rank:
            os.environ["NCCL_HOSTID"] = f"deepseek-det-rank-{self.world.rank}"

    def _open(self, member: Shard) -> Channel:
        """To the neighbours with whom this rank makes `member.size`. All ranks call it together."""
        rendezvous = self._rendezvous
        name = f"tensors/{member.size}/{self.world.rank // member.size}"
        backend: Any
        if self._device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = PATIENCE
            store = dist.PrefixStore(name, rendezvous.store)
            backend = dist.ProcessGroupNCCL(store, member.rank, member.size, options)
        else:
            backend = rendezvous.gloo(name, PATIENCE, member)
        channel = Channel(rendezvous, backend)
        self._channels[member.size] = channel
        if channel.is_nccl:
            # The first collective makes the communicator, through the store, which has little
            # patience. The ranks are together now; loading will drive them minutes apart.
            channel.stacked(torch.zeros(1, device=self._device))
            torch.cuda.synchronize(self._device)
        return channel

    def _abort(self) -> None:
        channels = [channel for channel in self._channels.values() if channel.is_nccl]
        if self._rendezvous.ending() == STOPPED:  # perhaps at exit, when no thread can start
            for channel in channels:
                channel.abort()
            return
        # Side by side: one communicator's abort may wait for a stuck kernel of another's.
        threads = [threading.Thread(target=channel.abort, daemon=True) for channel in channels]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def check(self) -> None:
        self._rendezvous.check()

    def watched(self) -> AbstractContextManager[None]:
        return self._watchdog.timing()

    def set_alarm(self, alarm: Callable[[str], None]) -> None:
        self._watchdog.alarm = alarm

    def broadcast(self, tensor: Tensor) -> Tensor:
        if self.world.rank == 0:
            out = tensor.to(self._device).contiguous()
        else:
            out = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        self._all.broadcast(out)
        return out

    def exchange_integers(self, values: list[int]) -> list[list[int]]:
        return self._host.stacked(torch.tensor(values)).tolist()

    def exchange(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        (longest,) = max(self.exchange_integers([len(text)]))
        rows = self._host.stacked(_as_tensor(text.ljust(longest))).numpy()
        return [json.loads(row.tobytes()) for row in rows]

    def broadcast_bytes(self, data: bytes = b"") -> bytes:
        size = torch.tensor([len(data)])
        self._host.broadcast(size)
        if not size:
            return b""
        buffer = _as_tensor(data or bytes(int(size)))
        self._host.broadcast(buffer)
        return buffer.numpy().tobytes()

    def collect_bytes(self, data: bytes, sizes: list[int]) -> list[bytes]:
        nothing = [0] * self.world.size
        received = nothing if self.world.rank else sizes
        joined = self._host.all_to_all(_as_tensor(data), [len(data), *nothing[1:]], received)
        return [part.numpy().tobytes() for part in joined.split(received)]

    def close(self, failure: str | None = None) -> None:
        self._rendezvous.dismiss(failure or STOPPED)
