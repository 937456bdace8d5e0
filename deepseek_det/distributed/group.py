"""Several ranks in processes of their own. Collectives only move bytes, and add nothing."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import EngineError
from . import nccl_settings
from .connections.channel import Channel
from .connections.rendezvous import STOPPED, Rendezvous
from .connections.watchdog import Watchdog
from .layout import Layout, Shard
from .sharded import Sharded
from .trials import Trial, trials

# A lost rank is the rendezvous's to notice.
# This only has to outlast the slowest rank's download and load.
PATIENCE = timedelta(hours=12)


class Group(Sharded):
    """Tensors go by NCCL between GPUs and by Gloo between CPUs. The hosts agree through Gloo."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        device: torch.device,
        when_broken: Callable[[], None] | None = None,
    ) -> None:
        args = rendezvous.args
        layout = Layout.of(args)
        self.world = Shard(rendezvous.rank, layout.tp)
        self._rendezvous = rendezvous
        self._device = device
        self._channels: dict[int, Channel] = {}  # for tensors, by their number of ranks
        self._watchdog = Watchdog(args.watchdog_timeout)
        rendezvous.assemble()
        rendezvous.watch(self._watchdog, when_broken or self._abort)
        self._links = rendezvous.links("messages")
        host_group = rendezvous.gloo("steps", PATIENCE, self.world)
        self._host = Channel(rendezvous, host_group, self._count_call)
        on_gpu = device.type == "cuda"
        place = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else args.node_rank
        places = self.exchange(place)
        self.neighbours = places.count(place)
        if on_gpu:
            shares_cards = len(set(places)) < len(places)
            nccl_settings.configure_rank(args, rendezvous.rank, shares_cards)
        super().__init__(layout, rendezvous.rank, self._open)

    def _count_call(self) -> None:
        self._watchdog.calls += 1

    def _open(self, member: Shard) -> Channel:
        """Open the channel to the neighbours with whom this rank makes `member.size`.

        All ranks call this together.
        """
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
        # Groups of fewer than all ranks may make different numbers of calls.
        on_call = self._count_call if member.size == self.world.size else self.note_progress
        channel = Channel(rendezvous, backend, on_call)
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
        return self._watchdog.watched()

    def excused(self) -> AbstractContextManager[None]:
        return self._watchdog.excused()

    def note_progress(self) -> None:
        self._watchdog.progress += 1

    def set_alarm(self, alarm: Callable[[str], None]) -> None:
        self._watchdog.alarm = alarm

    def broadcast(self, tensor: Tensor) -> Tensor:
        if self.world.rank == 0:
            out = tensor.to(self._device).contiguous()
        else:
            out = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        self._channels[self.world.size].broadcast(out)
        return out

    def trials(self, size: int) -> Iterator[Trial]:
        for ranks, channel in self._channels.items():
            # NCCL sets memory aside for each peer of an all-to-all, so it is tried only where used.
            all_to_all = ranks == self.shard.size or (self.dispatches and ranks == self.world.size)
            yield from trials(channel, self.world.rank % ranks, size, self._device, all_to_all)

    def exchange_integers(self, values: list[int]) -> list[list[int]]:
        return self._host.stacked(torch.tensor(values)).tolist()

    def exchange(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        (longest,) = max(self.exchange_integers([len(text)]))
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        rows = self._host.stacked(padded).numpy()
        return [json.loads(row.tobytes()) for row in rows]

    @contextmanager
    def _messaging(self) -> Iterator[None]:
        self.check()
        self._count_call()
        try:
            yield
        except OSError as error:
            symptom = f"the other ranks cannot be reached: {error}"
            raise EngineError(self._rendezvous.cause(symptom)) from None

    def broadcast_bytes(self, data: bytes = b"") -> bytes:
        with self._messaging():
            if self.world.rank:
                return self._links[0].receive(self.check)
            for link in self._links.values():
                link.send(data, self.check)
            return data

    def collect_bytes(self, data: bytes) -> list[bytes]:
        with self._messaging():
            if self.world.rank == 0:
                firsts = range(self.shard.size, self.world.size, self.shard.size)
                return [data, *(self._links[rank].receive(self.check) for rank in firsts)]
            if self.shard.rank == 0:
                self._links[0].send(data, self.check)
            return []

    def close(self, failure: str | None = None) -> None:
        self._rendezvous.dismiss(failure or STOPPED)
