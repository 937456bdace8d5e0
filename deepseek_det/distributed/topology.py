"""Which rank runs where, and which sizes a model allows: pure rules."""

from typing import Any

from ..config.server_args import ServerArgs
from ..errors import StartupError

LOOPBACK = "127.0.0.1"
# Every other flag is rank 0's.
OWN_FLAGS = ("model_path", "node_rank", "dist_init_addr", "base_gpu_id")


def meeting_place(args: ServerArgs) -> tuple[str, int]:
    """Port 0 is any free one."""
    if args.dist_init_addr is None:
        if args.nnodes > 1:
            raise StartupError(
                f"--nnodes {args.nnodes} needs --dist-init-addr HOST:PORT, an address of machine 0"
            )
        return LOOPBACK, 0
    host, _, port = args.dist_init_addr.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise StartupError(
            f"--dist-init-addr {args.dist_init_addr}: it must be HOST:PORT, or [IPV6]:PORT"
        )
    return host.strip("[]") if args.nnodes > 1 else LOOPBACK, int(port)


def local_ranks(args: ServerArgs) -> range:
    """The ranks of this machine."""
    if args.tp_size % args.nnodes:
        raise StartupError(f"--nnodes {args.nnodes} does not divide --tp-size {args.tp_size}")
    if args.node_rank >= args.nnodes:
        raise StartupError(f"--node-rank {args.node_rank}: it must be under --nnodes {args.nnodes}")
    count = args.tp_size // args.nnodes
    return range(args.node_rank * count, (args.node_rank + 1) * count)


def gpu_of(args: ServerArgs, rank: int, gpus: int) -> int:
    """A GPU for each rank, from --base-gpu-id on. If there is only one, they share it."""
    ranks = local_ranks(args)
    usable = gpus - args.base_gpu_id
    if usable < 1:
        raise StartupError(
            f"--base-gpu-id {args.base_gpu_id}: this machine's GPUs are numbered 0 to {gpus - 1}"
        )
    if 1 < usable < len(ranks):
        raise StartupError(
            f"--tp-size {args.tp_size} needs {len(ranks)} GPUs on this machine, "
            f"and it has {usable} from --base-gpu-id {args.base_gpu_id} on"
        )
    return args.base_gpu_id + ranks.index(rank) % usable


def check_alike(parts_by_rank: list[dict[str, Any]]) -> None:
    """Ranks whose fingerprints differ would mix two kinds of arithmetic in one answer."""
    for rank, parts in enumerate(parts_by_rank):
        for name, expected in parts_by_rank[0].items():
            if (found := parts.get(name)) != expected:
                raise StartupError(
                    f"the ranks' fingerprints differ in {name}: rank 0 has {expected}, "
                    f"rank {rank} has {found}"
                )
