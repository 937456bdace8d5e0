"""NCCL's environment variables. It reads each once for the whole process, and the user's win."""

import ipaddress
import logging
import os

from ..config.server_args import ServerArgs

logger = logging.getLogger(__name__)

INTERFACE = "NCCL_SOCKET_IFNAME"
LOOPBACK_INTERFACE = "lo"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def confine_if_local(args: ServerArgs) -> None:
    """Keep NCCL on loopback, in a server that no other machine can call.

    Any other server may be asked to join a trainer's group, which needs the network.
    """
    if args.tp_size > 1 and args.nnodes == 1 and _is_loopback(args.host):
        os.environ.setdefault(INTERFACE, LOOPBACK_INTERFACE)


def is_confined() -> bool:
    return os.environ.get(INTERFACE, "").removeprefix("=") == LOOPBACK_INTERFACE


def configure_rank(args: ServerArgs, rank: int, shares_cards: bool) -> None:
    """Call this before the rank makes its first communicator."""
    # NCCL would register the buffers of captured collectives, and replays have hung on those.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if not shares_cards:
        return
    logger.warning("Ranks share a GPU, so NCCL joins them by sockets; this only checks bits")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if args.nnodes == 1 and "WORLD_SIZE" not in os.environ:  # or a trainer's job needs the network
        os.environ.setdefault(INTERFACE, LOOPBACK_INTERFACE)
    # NCCL refuses two ranks on one card, unless it takes them for two hosts.
    if rank:
        os.environ["NCCL_HOSTID"] = f"deepseek-det-rank-{rank}"
