"""The routes that `deepseek-det locate` asks. They show activations, so they are the admin's."""

import asyncio

from fastapi import FastAPI, Request, Response

from ..client import control_bodies as bodies
from ..client.client import Client
from .bodies import read_body
from .openapi import taking
from .replies import json_reply, while_connected


def add_routes(app: FastAPI, client: Client) -> None:
    @app.post("/trace", openapi_extra=taking(bodies.TraceRequest))
    async def trace(request: Request) -> Response:
        """Return a hash of every operation's value for each token of a prompt."""
        body = bodies.TraceRequest.read(await read_body(request))
        found = await while_connected(request.receive, client.trace(body))
        return await asyncio.to_thread(json_reply, found)

    @app.post("/hash_weights", openapi_extra=taking(bodies.DigestsRequest))
    async def hash_weights(request: Request) -> Response:
        """Return the digests of the named tensors, as they are in memory."""
        body = bodies.DigestsRequest.read(await read_body(request))
        return json_reply({"digests": await client.weight_digests(body)})
