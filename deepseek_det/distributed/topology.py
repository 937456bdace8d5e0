"""Which machine and GPU each rank runs on, and where the ranks meet."""

from typing import Any

from ..config.server_args import ServerArgs
from ..errors import StartupError

LOOPBACK = "127.0.0.1"
# A machine keeps its own values of these flags, and takes all others from rank 0.
OWN_FLAGS = ("model_path", "node_rank", "dist_init_addr", "base_gpu_id")


def meeting_place(args: ServerArgs) -> tuple[str, int]:
    """Return the host and port of rank 0's store. Port 0 stands for any free one."""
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
    """Return the ranks that run on this machine."""
    if args.tp_size % args.nnodes:
        raise StartupError(f"--nnodes {args.nnodes} does not divide --tp-size {args.tp_size}")
    if args.node_rank >= args.nnodes:
        raise StartupError(f"--node-rank {args.node_rank}: it must be under --nnodes {args.nnodes}")
    count = args.tp_size // args.nnodes
    return range(args.node_rank * count, (args.node_rank + 1) * count)


def gpu_of(args: ServerArgs, rank: int, gpus: int) -> int:
    """Give each rank a GPU, from --base-gpu-id on. If there is only one, the ranks share it."""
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
    """Refuse ranks whose fingerprints differ, which would mix two kinds of arithmetic."""
    for rank, parts in enumerate(parts_by_rank):
        for name, expected in parts_by_rank[0].items():
            if (found := parts.get(name)) != expected:
                raise StartupError(
                    f"the ranks' fingerprints differ in {name}: rank 0 has {expected}, "
                    f"rank {rank} has {found}"
                )
