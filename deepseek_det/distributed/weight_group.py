"""A torch.distributed group in which a trainer, its rank 0, broadcasts weights to servers' ranks.

It stands apart from torch's default group, and carries nothing but tensors' bytes.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import nccl_settings

JOIN = timedelta(minutes=2)
TRANSFER = timedelta(minutes=10)
NCCL_FAULTS = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
CLEAN_UP_ONLY = "2"


class Membership(NamedTuple):
    """One member's place in a group."""

    group_name: str
    backend: str  # nccl or gloo
    rank: int
    world_size: int


def address_towards(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    """Return this machine's address on the network that leads to `host`."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # picks a route, and sends nothing
        return family, probe.getsockname()[0]


def _is_own(host: str, port: int) -> bool:
    """Tell whether `host` is this machine."""
    _, own_address = address_towards(host, port)
    addresses = {found[-1][0] for found in socket.getaddrinfo(host, port)}
    return ipaddress.ip_address(own_address).is_loopback or own_address in addresses


@contextmanager
def _surviving_faults() -> Iterator[None]:
    """Keep torch from ending the whole process when an NCCL group made here loses a peer."""
    before = os.environ.get(NCCL_FAULTS)
    os.environ[NCCL_FAULTS] = CLEAN_UP_ONLY
    try:
        yield
    finally:
        del os.environ[NCCL_FAULTS]
        if before is not None:
            os.environ[NCCL_FAULTS] = before


def _open_nccl(store: dist.Store, member: Membership) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = TRANSFER
    with _surviving_faults():
        return dist.ProcessGroupNCCL(store, member.rank, member.world_size, options)


def _open_gloo(store: dist.Store, member: Membership, own_address: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        options._devices = [gloo.create_device(interface=interface)]
    else:
        options._devices = [gloo.create_device(hostname=own_address)]
    options._timeout = JOIN
    group = gloo(store, member.rank, member.world_size, options)
    group._set_default_timeout(TRANSFER)
    return group


class WeightGroup:
    def __init__(
        self, store: dist.Store, member: Membership, own_address: str, device: torch.device
    ) -> None:
        """NCCL uses `device`. Gloo uses the host, and returns once every member has come."""
        self._store = store  # it outlives `close`, for the members who have yet to leave
        self._is_nccl = member.backend == "nccl"
        self.device = device if self._is_nccl else torch.device("cpu")
        # The keys under which a trainer that used torch's own helpers looks for its peers.
        for prefix in (member.group_name, f"{member.group_name}/", f"{self.device.type}/"):
            store = dist.PrefixStore(prefix, store)
        if self._is_nccl:
            self._backend = _open_nccl(store, member)
        else:
            self._backend = _open_gloo(store, member, own_address)

    @classmethod
    def join(cls, host: str, port: int, member: Membership, device: torch.device) -> "WeightGroup":
        """Join as a receiver. The trainer's store listens at `host` and `port`."""
        _, own_address = address_towards(host, port)
        if member.backend == "nccl" and nccl_settings.is_confined() and not _is_own(host, port):
            raise OSError(
                f"it is on another machine, and {nccl_settings.INTERFACE} is lo, as it is by "
                "default while --host is loopback; start with another --host, or set it"
            )
        store = dist.TCPStore(host, port, member.world_size, is_master=False, timeout=JOIN)
        store.set_timeout(TRANSFER)
        return cls(store, member, own_address, device)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Fill the tensors with rank 0's values. Each must be contiguous, and on `device`."""
        # Not every backend knows FP8.
        plain = [x.view(torch.uint8) if x.element_size() == 1 else x for x in tensors]
        for work in [self._backend.broadcast([x]) for x in plain]:
            work.wait(TRANSFER)  # with a limit, NCCL too makes the host wait, and raises

    def close(self) -> None:
        """Leave without waiting for the other members, who may be gone."""
        if self._is_nccl:
            self._backend.abort()
        self._backend = None
