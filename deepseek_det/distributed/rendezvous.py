"""Where the ranks meet, and how each learns that the others have gone,
whatever it is doing at the time.

Rank 0 keeps a store. Whoever ends the run writes the reason there. A thread in every rank meets the
others' a few times a second, on connections of their own, so a rank that could write nothing is
missed too.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from ..config.server_args import ServerArgs, option
from ..errors import EngineError, StartupError
from ..version import __version__
from .addresses import listen, own_address, resolved
from .layout import Shard
from .processes import STOP_SECONDS, WorkerRanks
from .topology import OWN_FLAGS, local_ranks, meeting_place
from .watchdog import Watchdog

logger = logging.getLogger(__name__)

JOIN = timedelta(minutes=10)
SILENCE = timedelta(minutes=2)  # a rank that is silent for this long is lost
BEAT_SECONDS = 0.25
STOPPED = "the engine was shut down"  # the one ending that is no failure


class Rendezvous:
    def __init__(
        self, args: ServerArgs, rank: int, store: dist.Store, workers: WorkerRanks | None = None
    ) -> None:
        self.args = args
        self.rank = rank
        self.store = store
        self._workers = workers
        self.broken = False
        self._dismissed = False
        self._watcher: threading.Thread | None = None

    @classmethod
    def host(cls, args: ServerArgs) -> "Rendezvous":
        """On rank 0: open the store, and start this machine's other ranks."""
        listener, host = listen(args)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host, port, None, True, JOIN, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        store.set("settings", json.dumps([__version__, dict(args)]))
        workers = WorkerRanks(args.replace(dist_init_addr=f"{host}:{port}"), local_ranks(args)[1:])
        return cls(args, 0, store, workers)

    @classmethod
    def visit(cls, args: ServerArgs, rank: int) -> "Rendezvous":
        try:
            return cls(args, rank, dist.TCPStore(*meeting_place(args), timeout=JOIN))
        except RuntimeError as error:
            raise StartupError(
                f"--dist-init-addr {args.dist_init_addr}: machine 0 does not answer there"
            ) from error

    def leaders_args(self) -> ServerArgs:
        """Rank 0's resolved flags, so that every rank runs the same scheduler."""
        version, flags = json.loads(self.store.get("settings"))
        if version != __version__:
            raise StartupError(f"its version is {__version__}, and rank 0's is {version}")
        for name in ("tp_size", "nnodes"):
            if flags[name] != getattr(self.args, name):
                raise StartupError(
                    f"its {option(name)} is {getattr(self.args, name)}, "
                    f"and rank 0's is {flags[name]}"
                )
        return ServerArgs(**flags | {name: getattr(self.args, name) for name in OWN_FLAGS})

    def assemble(self) -> None:
        """Wait for every rank to come, or for one to fail."""
        if self.args.node_rank:
            self.store.compare_set("machine 0", "", resolved(self.args).host)
        if self.store.add(f"present/{self.rank}", 1) > 1:
            raise StartupError(f"two machines have --node-rank {self.args.node_rank}")
        if self.rank == 0:
            logger.info("Waiting for %d more ranks", self.args.tp_size - 1)
        deadline = time.monotonic() + JOIN.total_seconds()
        while absent := [
            rank for rank in range(self.args.tp_size) if not self.store.check([f"present/{rank}"])
        ]:
            if reason := self.ending() or (self._workers and self._workers.failure()):
                raise StartupError(reason)
            if time.monotonic() > deadline:
                raise StartupError(
                    f"rank {absent[0]} did not come within {JOIN.seconds // 60} minutes"
                )
            time.sleep(0.05)
        self.store.set_timeout(SILENCE)

    def address(self) -> str:
        """Where the other ranks can reach this one, once all have come."""
        return own_address(self.args, lambda: self.store.get("machine 0").decode())

    def gloo(self, name: str, timeout: timedelta, member: Shard) -> dist.ProcessGroupGloo:
        """A group apart from torch's default one, which a trainer in this process may be using."""
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        device = dist.ProcessGroupGloo.create_device  # type: ignore[attr-defined]
        interface = (
            os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
            if self.args.nnodes > 1
            else ""
        )
        options._devices = [
            device(interface=interface) if interface else device(hostname=self.address())
        ]
        options._timeout = SILENCE
        options._threads = 1
        group = dist.ProcessGroupGloo(
            dist.PrefixStore(name, self.store), member.rank, member.size, options
        )
        group._set_default_timeout(timeout)
        return group

    def watch(self, watchdog: Watchdog, when_broken: Callable[[], None]) -> None:
        pulse = self.gloo("pulse", SILENCE, Shard(self.rank, self.args.tp_size))

        def beat() -> None:
            with suppress(RuntimeError):  # a connection closed, or fell silent
                while not (self.ending() if self.rank else self._dismissed):
                    reports = torch.tensor(watchdog.report())
                    pulse.allreduce([reports]).wait()  # type: ignore[attr-defined]
                    if reason := watchdog.verdict(reports.tolist()):
                        self.end(reason)
                        watchdog.alarm(reason)
                        break
                    time.sleep(BEAT_SECONDS)
            self.broken = True
            when_broken()

        self._watcher = threading.Thread(target=beat, daemon=True)
        self._watcher.start()

    def check(self) -> None:
        if self.broken:
            raise EngineError(self.cause("another rank has gone, or does not answer"))

    def ending(self) -> str | None:
        with suppress(RuntimeError):  # the store went with rank 0
            return self.store.get("ending").decode() if self.store.check(["ending"]) else None
        return "rank 0 has gone"

    def end(self, reason: str) -> None:
        """The first reason given is the one that stays."""
        with suppress(RuntimeError):
            self.store.compare_set("ending", "", reason)

    def cause(self, symptom: str) -> str:
        """Why the ranks can no longer reach each other."""
        if not self.ending() and self._workers:
            # A process's connections close just before its status can be read.
            time.sleep(BEAT_SECONDS)
        return self.ending() or (self._workers and self._workers.failure()) or symptom

    def leave(self) -> None:
        with suppress(RuntimeError):
            self.store.add("left", 1)

    def dismiss(self, reason: str) -> None:
        """On rank 0: return when the others have gone."""
        self.end(reason)
        deadline = time.monotonic() + STOP_SECONDS
        if self._workers:
            self._workers.stop()
        while (
            self.args.nnodes > 1
            and self.store.add("left", 0) < self.args.tp_size - 1
            and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        self._dismissed = True  # not sooner: the others read the ending between two beats
        if self._watcher:
            self._watcher.join(STOP_SECONDS)
