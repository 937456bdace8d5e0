"""One of two ranks, as `python -m tests.distributed.connections.slow_rank RANK PORT DEVICE`.

Rank 0 takes longer to load than the store is willing to wait.
"""

import json
import os
import sys
import time
from datetime import timedelta

import torch

from deepseek_det.config.server_args import ServerArgs
from deepseek_det.distributed.connections import rendezvous
from deepseek_det.distributed.group import Group

STORE_SECONDS = 6


def main(rank, port, device):
    rendezvous.CONNECT = timedelta(seconds=STORE_SECONDS)
    args = ServerArgs(
        "unused", tp_size=2, nnodes=2, node_rank=rank, dist_init_addr=f"127.0.0.1:{port}"
    )
    own = torch.full((1, 2), rank + 1.0, device=device)
    meeting = rendezvous.Rendezvous.visit(args, rank) if rank else rendezvous.Rendezvous.host(args)
    group = Group(meeting, own.device)
    if rank == 0:
        time.sleep(STORE_SECONDS + 3)
    found = {
        "gathered": group.gather(own).tolist(),
        "broadcast": group.broadcast(own).tolist(),
    }
    print(json.dumps(found), flush=True)
    sys.stdin.read()  # until the other rank has answered too
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
