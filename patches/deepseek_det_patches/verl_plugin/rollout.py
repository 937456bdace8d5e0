"""What each of verl's training workers holds of the engine: it wakes it and sends it weights."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ray
import safetensors.torch
import torch
from torch import Tensor
from verl.workers.rollout.base import BaseRollout

from ..trainer.patch import require_equal_numerics
from ..trainer.updates import BUCKET_BYTES, buckets, join_gathering
from .server import server_name
from .settings import refuse


@dataclass(frozen=True)
class PatchedWeights:
    """A patched trainer's tensors, with the numerics that the engine must share."""

    tensors: Iterator[tuple[str, Tensor]]
    fingerprint_parts: dict[str, Any]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self.tensors


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


class EngineRollout(BaseRollout):
    """Of the workers whose cards a replica shares, the first speaks to it."""

    @property
    def _is_first(self) -> bool:
        return not any(self.device_mesh.get_coordinate()[1:])

    @cached_property
    def _server(self) -> Any:
        return ray.get_actor(server_name(self.device_mesh.get_local_rank("dp")))

    async def resume(self, tags: list[str]) -> None:
        if self._is_first:
            await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        if self._is_first:
            await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: Iterable[tuple[str, Tensor]],
        global_steps: int | None = None,
        peft_config: Any = None,
        **options: Any,
    ) -> None:
        refuse({"the engine takes merged weights; set model.lora.merge=True": peft_config})
        if isinstance(weights, PatchedWeights):
            server = await self._server.server_info.remote()
            require_equal_numerics(server["fingerprint_parts"], weights.fingerprint_parts)
        if not self._is_first:
            join_gathering(weights)
            return
        await self._server.begin_update.remote()
        copies = ((name, _on_host(tensor)) for name, tensor in weights)
        for bucket in buckets(copies, BUCKET_BYTES):
            packed = safetensors.torch.save(dict(bucket))
            await self._server.load_bucket.remote(packed, global_steps)
        await self._server.end_update.remote(global_steps)
