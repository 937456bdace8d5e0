"""Runs verl's own NCCL checkpoint engine on CPUs: torch stands in for CuPy, and Gloo for NCCL.

A run names this module as its `custom_backend_module`, and the backend `cpu_nccl`.
"""

import os
import sys
import time
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from verl.checkpoint_engine import CheckpointEngineRegistry

sys.modules["cupy"] = SimpleNamespace(
    zeros=torch.zeros, asarray=torch.asarray, uint8=torch.uint8, ndarray=torch.Tensor
)
from verl.checkpoint_engine import nccl_checkpoint_engine as nccl  # noqa: E402

del sys.modules["cupy"]


class GlooCollective:
    group = None

    def is_group_initialized(self, name):
        return self.group is not None

    def init_collective_group(self, world_size, rank, backend, name):
        store = dist.FileStore(os.path.expanduser(f"~/{name}.group"), world_size)
        self.group = dist.ProcessGroupGloo(store, rank, world_size)

    def barrier(self, name):
        time.sleep(1)  # ZeroMQ drops what is published before a subscriber has connected
        self.group.barrier().wait()

    def broadcast(self, tensor, src_rank, group_name):
        self.group.broadcast(tensor, src_rank).wait()


nccl.collective = GlooCollective()
torch.cuda.synchronize = lambda: None


@CheckpointEngineRegistry.register("cpu_nccl")
class CpuNccl(nccl.NCCLCheckpointEngine):
    def prepare(self):
        zeros = torch.zeros
        with mock.patch("torch.zeros", lambda size, dtype, device: zeros(size, dtype=dtype)):
            return super().prepare()
