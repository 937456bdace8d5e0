"""Where the ranks meet, and how each learns that the run has ended, whatever it is doing.

Rank 0 keeps a store, and whoever ends the run writes the reason there. A thread in every rank runs
`pulse.py`, which also notices a rank that could write nothing.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from ...config.server_args import ServerArgs, option
from ...errors import EngineError, StartupError
from ...version import __version__
from ..layout import Shard
from ..processes import STOP_SECONDS, WORKER_RANK, WorkerRanks
from ..topology import OWN_FLAGS, local_ranks, meeting_place
from . import pulse
from .addresses import listen, own_address, resolved
from .links import GLANCE_SECONDS, Link
from .watchdog import Watchdog

logger = logging.getLogger(__name__)

JOIN = timedelta(minutes=10)
CONNECT = timedelta(minutes=2)  # for ranks that have all come to reach each other
GREETING_SECONDS = 10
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
        self._loss: pulse.Loss | None = None

    @classmethod
    def host(cls, args: ServerArgs, module: str = WORKER_RANK) -> "Rendezvous":
        """Open the store on rank 0, and start this machine's other ranks, which run `module`."""
        listener, host = listen(args)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host, port, None, True, JOIN, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        store.set("settings", json.dumps([__version__, dict(args)]))
        joining = args.replace(dist_init_addr=f"{host}:{port}")
        return cls(args, 0, store, WorkerRanks(joining, local_ranks(args)[1:], module))

    @classmethod
    def visit(cls, args: ServerArgs, rank: int) -> "Rendezvous":
        try:
            return cls(args, rank, dist.TCPStore(*meeting_place(args), timeout=JOIN))
        except RuntimeError as error:
            raise StartupError(
                f"--dist-init-addr {args.dist_init_addr}: machine 0 does not answer there"
            ) from error

    def leaders_args(self) -> ServerArgs:
        """Return rank 0's resolved flags, so that every rank runs the same scheduler."""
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
            self._check_start()
            if time.monotonic() > deadline:
                raise StartupError(
                    f"rank {absent[0]} did not come within {JOIN.seconds // 60} minutes"
                )
            time.sleep(0.05)
        self.store.set_timeout(CONNECT)

    def _check_start(self) -> None:
        if reason := self.ending() or (self._workers and self._workers.failure()):
            raise StartupError(reason)

    def address(self) -> str:
        """Return the address at which the others can reach this rank, once all have come."""
        return own_address(self.args, lambda: self.store.get("machine 0").decode())

    def gloo(self, name: str, timeout: timedelta, member: Shard) -> dist.ProcessGroupGloo:
        """Make a group apart from torch's default one, which a trainer here may be using."""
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
        options._timeout = CONNECT
        options._threads = 1
        group = dist.ProcessGroupGloo(
            dist.PrefixStore(name, self.store), member.rank, member.size, options
        )
        group._set_default_timeout(timeout)
        return group

    def links(self, name: str) -> dict[int, Link]:
        """Connect rank 0 with each other rank. Returns this rank's links, by the other end."""
        check = pulse.time_limit(CONNECT.total_seconds())
        try:
            if self.rank == 0:
                return self._accept_links(name, check)
            host, port, token = json.loads(self.store.get(name))
            link = Link(socket.create_connection((host, port), CONNECT.total_seconds()))
            link.send(f"{token} {self.rank}".encode(), check)
            return {0: link}
        except OSError as error:
            raise StartupError(f"the ranks cannot connect to each other: {error!r}") from error

    def _accept_links(self, name: str, check: Callable[[], None]) -> dict[int, Link]:
        host = self.address()
        token = secrets.token_hex(8)
        ranks = {f"{token} {rank}".encode(): rank for rank in range(1, self.args.tp_size)}
        links: dict[int, Link] = {}
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family, backlog=len(ranks) + 1) as listener:
            listener.settimeout(GLANCE_SECONDS)
            self.store.set(name, json.dumps([host, listener.getsockname()[1], token]))
            while len(links) < len(ranks):
                check()
                self._check_start()
                with suppress(OSError, KeyError):  # nobody came yet, or a stranger did
                    link = Link(listener.accept()[0])
                    greeting = link.receive(pulse.time_limit(GREETING_SECONDS), most_bytes=64)
                    links[ranks[greeting]] = link
        return dict(sorted(links.items()))

    def watch(self, watchdog: Watchdog, when_broken: Callable[[], None]) -> None:
        """Start the pulse. When it stops, for whatever reason, its thread calls `when_broken`."""
        links = self.links("pulse")

        def has_ended() -> bool:
            return self._dismissed or self.ending() is not None

        def beat() -> None:
            if self.rank:
                self._loss = pulse.follow(links[0], watchdog)
            elif loss := pulse.lead(links, watchdog, has_ended):
                self._loss = loss
                if loss.is_hang:
                    self.end(loss.reason)
                    watchdog.alarm(loss.reason)
            for link in links.values():
                link.close()
            self.broken = True
            when_broken()

        self._watcher = threading.Thread(target=beat, daemon=True)
        self._watcher.start()

    @property
    def has_lost_rank_0(self) -> bool:
        """Whether rank 0 has fallen silent. A call to its store would then never return."""
        return self.rank > 0 and self._loss is not None

    def check(self) -> None:
        if self.broken:
            raise EngineError(self.cause("another rank has gone"))

    def ending(self) -> str | None:
        """Return the reason why the run has ended, if it has."""
        if self._loss and self.has_lost_rank_0:
            return self._loss.reason
        with suppress(RuntimeError):  # the store went with rank 0
            return self.store.get("ending").decode() if self.store.check(["ending"]) else None
        return "rank 0 has gone"

    def end(self, reason: str) -> None:
        """End the run. The first reason that any rank gives is the one that stays."""
        if not self.has_lost_rank_0:
            with suppress(RuntimeError):
                self.store.compare_set("ending", "", reason)

    def cause(self, symptom: str) -> str:
        """Say why the ranks can no longer reach each other."""
        if not self.ending():
            # A process's connections close just before its status can be read.
            time.sleep(pulse.BEAT_SECONDS)
        symptom = self._loss.reason if self._loss else symptom
        return self.ending() or (self._workers and self._workers.failure()) or symptom

    def leave(self) -> None:
        if not self.has_lost_rank_0:
            with suppress(RuntimeError):
                self.store.add("left", 1)

    def dismiss(self, reason: str) -> None:
        """End the run from rank 0, and return when the others have gone."""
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
        self._dismissed = True
        if self._watcher:
            self._watcher.join(STOP_SECONDS)
