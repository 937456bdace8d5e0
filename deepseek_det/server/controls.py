"""Routes that change the engine's state: its cache, its weights, its memory.

One that waits for earlier requests is withdrawn if its caller leaves first.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from ..client import control_bodies as bodies
from ..client.client import Client
from ..engine import calls
from ..errors import RequestError
from ..generation.protocol import Body
from .bodies import read_body
from .openapi import asking, taking
from .replies import json_reply, while_connected

NO_PICKLE = (
    "serialized_named_tensors is a pickle, which this server never loads; use "
    "/update_weights_from_distributed, /update_weights_from_disk or deepseek_det.Engine. "
    "In slime, leave out --colocate or give --update-weight-transport disk"
)


async def _flush_timeout(request: Request) -> float:
    seconds: Any = request.query_params.get("timeout", 0)
    with suppress(ValueError):
        seconds = float(seconds)
    body = await read_body(request, optional=True)
    return bodies.FlushQuery.read({"timeout": seconds} | body).timeout


async def _flush(client: Client, deadline: float) -> None:
    while True:
        try:
            await client.call(calls.FlushCache())
            return
        except RequestError:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(0.05)


def _weights_refused(error: RequestError) -> Response:
    return json_reply(
        {"success": False, "message": str(error), "error": {"message": str(error)}}, 400
    )


def add_routes(app: FastAPI, client: Client) -> None:
    waiting = asking(bodies.FlushQuery)

    @app.get("/flush_cache", openapi_extra=waiting)
    @app.post("/flush_cache", openapi_extra=waiting)
    async def flush_cache(request: Request) -> Response:
        """Forget every cached prefix.

        Refused if requests still run or wait after `timeout` seconds.
        """
        deadline = time.monotonic() + await _flush_timeout(request)
        await while_connected(request.receive, _flush(client, deadline))
        return PlainTextResponse("Cache flushed.\n")

    @app.post("/reset_sample_counts")
    async def reset_sample_counts() -> Response:
        """Start the samples of requests without a seed from the first again, as a restart does."""
        await asyncio.to_thread(client.sample_counts.reset)
        return json_reply({"status": "ok"})

    def add_for_weights(
        record: type[calls.AnyControl],
        kind: type[Body],
        description: str,
        done: str,
        more: Callable[[Any], dict[str, Any]] = lambda body: {},
    ) -> None:
        """These say `success`, even in a refusal."""
        name = record.name()

        @app.post(f"/{name}", name=name, description=description, openapi_extra=taking(kind))
        async def control(request: Request) -> Response:
            try:
                body = kind.read(await read_body(request, optional=True))
                call = client.call(record(**body.model_dump()))
                await while_connected(request.receive, call)
            except RequestError as error:
                return _weights_refused(error)
            return json_reply({"success": True, "message": done, **more(body)})

    add_for_weights(
        calls.UpdateFromDisk,
        bodies.UpdateWeightsRequest,
        "Replace the weights with those of another checkpoint of the same model.",
        "The weights were updated.",
        lambda body: {"num_paused_requests": 0},
    )
    add_for_weights(
        calls.JoinGroup,
        bodies.JoinGroupRequest,
        "Join the torch.distributed group in which a trainer will broadcast weights.",
        "The group was joined.",
    )
    add_for_weights(
        calls.UpdateFromGroup,
        bodies.DistributedUpdateRequest,
        "Replace the named tensors with those that the group's rank 0 broadcasts.",
        "The weights were updated.",
    )
    add_for_weights(
        calls.LeaveGroup,
        bodies.GroupRequest,
        "Leave a trainer's group.",
        "The group was left.",
    )
    add_for_weights(
        calls.SetWeightVersion,
        bodies.WeightVersionRequest,
        "Give the current weights another label.",
        "The weight version was updated.",
        lambda body: {"new_version": body.new_version},
    )

    @app.post("/update_weights_from_tensor")
    async def update_weights_from_tensor() -> Response:
        """Always refused."""
        return _weights_refused(RequestError(NO_PICKLE))

    pausing = taking(bodies.PauseRequest, required=False)

    @app.post("/pause_generation", openapi_extra=pausing)
    async def pause_generation(request: Request) -> Response:
        """Hold requests back until /continue_generation."""
        mode = bodies.PauseRequest.read(await read_body(request, optional=True)).mode
        await while_connected(request.receive, client.pause(mode))
        return json_reply({"status": "ok", "message": "Generation is paused."})

    def add_plain(
        record: type[calls.AnyControl],
        kind: type[Body],
        description: str,
        withdrawable: bool = False,
    ) -> None:
        name = record.name()
        schema = taking(kind, required=False)

        @app.post(f"/{name}", name=name, description=description, openapi_extra=schema)
        async def control(request: Request) -> Response:
            body = kind.read(await read_body(request, optional=True))
            call = client.call(record(**body.model_dump()))
            await (while_connected(request.receive, call) if withdrawable else call)
            return json_reply({"status": "ok"})

    add_plain(calls.ContinueGeneration, Body, "Undo /pause_generation.")
    add_plain(
        calls.ReleaseMemory,
        bodies.ReleaseRequest,
        "Free the KV pool, the weights or both, so that a trainer can use their memory.",
        withdrawable=True,
    )
    add_plain(calls.ResumeMemory, bodies.MemoryRequest, "Undo /release_memory_occupation.")
