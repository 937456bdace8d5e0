"""Derives from --dist-init-addr the addresses that a machine listens on.

Debian resolves a machine's own name to loopback, where no other machine can reach it.
"""

import ipaddress
import logging
import socket
from collections.abc import Callable
from typing import NamedTuple

from ...config.server_args import ServerArgs
from ...errors import StartupError
from ..topology import LOOPBACK, meeting_place

logger = logging.getLogger(__name__)


class Address(NamedTuple):
    family: socket.AddressFamily
    host: str
    port: int


def resolved(args: ServerArgs) -> Address:
    """Resolve machine 0's address on this machine."""
    host, port = meeting_place(args)
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--dist-init-addr: cannot resolve {host}: {error}") from error
    return Address(family, str(address[0]), port)


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def listen(args: ServerArgs) -> tuple[socket.socket, str]:
    """Open the store's socket. Also returns the host at which this machine's ranks find it.

    Left to itself, the store would always listen on every interface.
    """
    name, port = meeting_place(args)
    address = resolved(args)
    interface = address.host
    if _is_loopback(address.host) and name not in (address.host, "localhost"):
        interface = ""
        logger.warning(
            "--dist-init-addr: %s is loopback on this machine, so port %d is open on every "
            "interface; give an IP address to choose one",
            name,
            port,
        )
    try:
        return socket.create_server((interface, port), family=address.family), address.host
    except OSError as error:
        raise StartupError(
            f"--dist-init-addr: cannot listen on {name}:{port}: {error.strerror}"
        ) from error


def own_address(args: ServerArgs, as_others_find_it: Callable[[], str]) -> str:
    """Return this machine's address on the network that joins the machines."""
    if args.nnodes == 1:
        return LOOPBACK
    leader = resolved(args)
    if args.node_rank == 0 and _is_loopback(leader.host):
        return as_others_find_it()
    with socket.socket(leader.family, socket.SOCK_DGRAM) as probe:
        probe.connect((leader.host, leader.port))  # picks a route, and sends nothing
        return probe.getsockname()[0]
