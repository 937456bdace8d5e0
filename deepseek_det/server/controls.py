"""Routes that change the engine's state: its cache, its weights, its memory.

One that waits for earlier requests is withdrawn if its caller leaves first.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from ..errors import RequestError
from ..frontend.client import Client
from ..frontend.protocol import Body
from . import openapi
from .bodies import read_body
from .protocol import FlushQuery, PauseRequest, UpdateWeightsRequest
from .replies import json_reply, while_connected


async def _read(request: Request) -> dict[str, Any]:
    if "origin" in request.headers:  # any page that a user opens may post to a server on loopback
        raise HTTPException(
            403, "this route is not for web pages, and the request has an Origin header"
        )
    return await read_body(request, optional=True)


async def _flush_timeout(request: Request) -> float:
    seconds: Any = request.query_params.get("timeout", 0)
    with suppress(ValueError):
        seconds = float(seconds)
    body = await read_body(request, optional=True)
    return FlushQuery.read({"timeout": seconds} | body).timeout


async def _flush(client: Client, deadline: float) -> None:
    while True:
        try:
            return await client.call("flush_cache")
        except RequestError:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(0.05)


def _weights_refused(error: RequestError) -> Response:
    return json_reply(
        {"success": False, "message": str(error), "error": {"message": str(error)}}, 400
    )


def add_routes(app: FastAPI, client: Client) -> None:
    waiting = openapi.asking(FlushQuery)

    @app.get("/flush_cache", openapi_extra=waiting)
    @app.post("/flush_cache", openapi_extra=waiting)
    async def flush_cache(request: Request) -> Response:
        """Forget every cached prefix.

        Refused if requests still run or wait after `timeout` seconds.
        """
        deadline = time.monotonic() + await _flush_timeout(request)
        await while_connected(request.receive, _flush(client, deadline))
        return PlainTextResponse("Cache flushed.\n")

    @app.post("/update_weights_from_disk", openapi_extra=openapi.taking(UpdateWeightsRequest))
    async def update_weights_from_disk(request: Request) -> Response:
        """Replace the weights with those of another checkpoint of the same model."""
        try:
            body = UpdateWeightsRequest.read(await _read(request))
            arguments = body.model_dump(exclude={"flush_cache"})
            update = client.call("update_weights_from_disk", **arguments)
            await while_connected(request.receive, update)
        except RequestError as error:
            return _weights_refused(error)
        return json_reply(
            {"success": True, "message": "The weights were updated.", "num_paused_requests": 0}
        )

    @app.post("/update_weights_from_tensor")
    async def update_weights_from_tensor() -> Response:
        """Always refused."""
        why = "serialized_named_tensors is a pickle, which this server never loads"
        return _weights_refused(
            RequestError(f"{why}; use /update_weights_from_disk, or deepseek_det.Engine")
        )

    @app.post("/pause_generation", openapi_extra=openapi.taking(PauseRequest, required=False))
    async def pause_generation(request: Request) -> Response:
        """Hold requests back until /continue_generation."""
        if PauseRequest.read(await _read(request)).mode == "abort":
            client.abort()
        await while_connected(request.receive, client.call("pause_generation"))
        return json_reply({"status": "ok", "message": "Generation is paused."})

    def add_plain(name: str, description: str, withdrawable: bool = False) -> None:
        @app.post(f"/{name}", name=name, description=description)
        async def control(request: Request) -> Response:
            Body.read(await _read(request))
            call = client.call(name)
            await (while_connected(request.receive, call) if withdrawable else call)
            return json_reply({"status": "ok"})

    add_plain("continue_generation", "Undo /pause_generation.")
    add_plain(
        "release_memory_occupation",
        "Free the KV pool, so that a trainer can use its memory.",
        withdrawable=True,
    )
    add_plain("resume_memory_occupation", "Undo /release_memory_occupation.")
