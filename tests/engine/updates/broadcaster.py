"""A trainer's end of a weight group, made by torch's own helpers as slime and AReaL make it."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.helpers import free_port

PATIENCE = timedelta(seconds=120)


def beside(call, work):
    """The results of `call`, which waits for the trainer, and of the trainer's `work`."""
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(call)
        result = work()
        return reply.result(), result


def described(tensors):
    return {
        "names": list(tensors),
        "dtypes": [str(x.dtype).removeprefix("torch.") for x in tensors.values()],
        "shapes": [list(x.shape) for x in tensors.values()],
    }


class Broadcaster:
    def __init__(self, ranks=1):
        self.name = uuid.uuid4().hex
        self.invitation = {
            "master_address": "127.0.0.1",
            "master_port": free_port(),
            "rank_offset": 1,
            "world_size": 1 + ranks,
            "group_name": self.name,
            "backend": "gloo",
        }

    def open(self):
        size = self.invitation["world_size"]
        port = int(self.invitation["master_port"])
        store = dist.PrefixStore(self.name, dist.TCPStore("127.0.0.1", port, size, True, PATIENCE))
        self.group, _ = c10d._new_process_group_helper(
            size, 0, [], "gloo", store, group_name=self.name, timeout=PATIENCE
        )

    def send(self, tensors):
        for work in [self.group.broadcast([x]) for x in tensors.values()]:
            work.wait()

    def close(self):
        """torch's own way needs a default group, which would stay behind for other tests."""
        group = vars(self).pop("group")
        c10d._unregister_process_group(self.name)
        for table in ("pg_map", "pg_names", "pg_backend_config", "pg_to_tag"):
            getattr(c10d._world, table).pop(group, None)
        for groups in c10d._world.tags_to_pg.values():
            groups[:] = [other for other in groups if other is not group]
