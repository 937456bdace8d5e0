"""An engine as a trainer uses it: in this process, or behind a URL."""

import socket
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

from deepseek_det import Engine
from deepseek_det.distributed.weight_group import TRANSFER, Membership, WeightGroup, address_towards
from deepseek_det.errors import EngineError, RemoteError
from deepseek_det.tools.locate import RemoteSide
from deepseek_det.tools.remote import Json, Remote, base_url
from deepseek_det.tracing.records import Side

from ..trainer.updates import BUCKET_BYTES, buckets, load_overlapped


class Sampler(Protocol):
    side: Side  # which explains a gap
    is_shared: bool  # by all of the trainer's processes

    def server_info(self) -> Json: ...

    def generate(self, body: Json) -> list[Json]:
        """Finished answers."""

    def update(self, tensors: Iterable[tuple[str, Tensor]], version: str) -> None:
        """Send the weights. After a failure the engine stays paused, so no mixture is served."""

    def disconnect(self) -> None:
        """Until the next update."""


class LocalSampler:
    is_shared = False

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.side: Side = engine

    def server_info(self) -> Json:
        return self._engine.get_server_info()

    def generate(self, body: Json) -> list[Json]:
        answers = self._engine.generate(**body)
        for answer in answers:
            if (finish := answer["meta_info"]["finish_reason"])["type"] == "abort":
                raise EngineError(f"a rollout did not finish: {finish['message']}")
        return answers

    def update(self, tensors: Iterable[tuple[str, Tensor]], version: str) -> None:
        self._engine.pause_generation("drain")
        load = partial(
            self._engine.update_weights_from_tensor, weight_version=version, partial=True
        )
        # On one card, a call takes longer than the copy of a usual bucket.
        load_overlapped(load, buckets(tensors, 4 * BUCKET_BYTES))
        self._engine.continue_generation()

    def disconnect(self) -> None:
        """Do nothing, as this sampler holds no connection between updates."""


class RemoteSampler(Remote):
    is_shared = True

    def __init__(self, url: str, api_key: str | None) -> None:
        super().__init__(base_url(url), api_key)
        self.side: Side = RemoteSide(url, api_key)
        self._group: WeightGroup | None = None
        self._group_name = f"trl-{uuid.uuid4().hex}"

    def server_info(self) -> Json:
        return self.info("server_info")

    def _post(self, route: str, **body: Any) -> None:
        self._fetch(route, body, self._key)

    @contextmanager
    def _posting(self, route: str, **body: Any) -> Iterator[None]:
        """The server answers only when the block has done its part. Its refusal says most."""
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(self._post, route, group_name=self._group_name, **body)
            try:
                yield
            except RuntimeError:
                self._leave()
                reply.result()
                raise
            reply.result()

    def _connect(self, device: torch.device) -> WeightGroup:
        server = urlsplit(self.url)
        family, host = address_towards(str(server.hostname), server.port or 80)
        backend = "nccl" if device.type == "cuda" else "gloo"
        member = Membership(self._group_name, backend, 0, 1 + self.server_info()["tp_size"])
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=TRANSFER,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        with self._posting(
            "/init_weights_update_group",
            master_address=host,
            master_port=port,
            rank_offset=1,
            world_size=member.world_size,
            backend=backend,
        ):
            return WeightGroup(store, member, host, device)

    def update(self, tensors: Iterable[tuple[str, Tensor]], version: str) -> None:
        self._post("/pause_generation", mode="drain")
        for bucket in buckets(tensors, BUCKET_BYTES):
            values = [tensor.contiguous() for _, tensor in bucket]
            self._group = self._group or self._connect(values[0].device)
            with self._posting(
                "/update_weights_from_distributed",
                names=[name for name, _ in bucket],
                dtypes=[str(tensor.dtype) for tensor in values],
                shapes=[tensor.shape for tensor in values],
                weight_version=version,
            ):
                self._group.broadcast(values)
        self._post("/continue_generation")

    def _leave(self) -> None:
        if self._group:
            self._group.close()
        self._group = None

    def disconnect(self) -> None:
        if group := self._group:
            self._group = None
            # The server may be gone, and that error is already on its way.
            with suppress(RemoteError), self._posting("/destroy_weights_update_group"):
                group.close()
