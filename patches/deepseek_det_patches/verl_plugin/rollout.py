"""What a verl worker on an engine's card holds of it: it wakes the engine and sends it weights.

That worker is the trainer's, or on separate cards one that receives the trainer's weights.
"""

from collections.abc import AsyncIterable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import ray
import torch
from torch import Tensor
from verl.utils.device import get_device_id
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from ..trainer.patch import require_equal_numerics
from ..trainer.shared_buckets import BucketWriter, SharedBucket, Wait
from .server import server_name
from .settings import refuse
from .stream import NUMERICS, PADDING, WeightStream, read_numerics


class EngineRollout(BaseRollout):
    """Of the workers whose cards a replica shares, the first speaks to it."""

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = 0
    ) -> None:
        """A trainer's worker is given the mesh, and a separate replica's its `replica_rank`."""
        super().__init__(config, model_config, device_mesh)
        self.replica_rank = device_mesh.get_local_rank("dp") if device_mesh else replica_rank

    @property
    def is_leader_rank(self) -> bool:
        """In either kind of worker group, a replica has consecutive ranks."""
        return torch.distributed.get_rank() % self.config.tensor_model_parallel_size == 0

    @cached_property
    def _server(self) -> Any:
        return ray.get_actor(server_name(self.replica_rank))

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: Iterable[tuple[str, Tensor]] | AsyncIterable[tuple[str, Tensor]],
        global_steps: int | None = None,
        peft_config: Any = None,
        **options: Any,
    ) -> None:
        """Every worker reads the whole stream, since gathering and receiving it are collective."""
        refuse({"the engine takes merged weights; set model.lora.merge=True": peft_config})
        is_leader = self.is_leader_rank
        if is_leader:
            await self._server.begin_update.remote()

        def send(bucket: SharedBucket) -> Wait:
            return self._server.load_bucket.remote(bucket, global_steps).future().result

        megabytes = self.config.checkpoint_engine.update_weights_bucket_megabytes
        writer = BucketWriter(torch.device(get_device_id()), megabytes * 2**20, send)
        if is_leader and isinstance(weights, WeightStream):
            weights = replace(weights, allocate=writer.allocate)
        async for name, tensor in ensure_async_iterator(weights):
            if name == NUMERICS:
                server = await self._server.server_info.remote()
                require_equal_numerics(server["fingerprint_parts"], read_numerics(tensor))
            elif is_leader and not name.startswith(PADDING):
                writer.write(name, tensor)
        if is_leader:
            writer.finish()
            await self._server.end_update.remote(global_steps)
