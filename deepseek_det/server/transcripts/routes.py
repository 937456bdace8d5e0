"""The route behind `run --url` and `verify --url`. It is no part of the API."""

import asyncio

from fastapi import FastAPI, Request, Response

from ..bodies import read_body
from ..replies import JsonReply, while_connected
from .service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/transcript", include_in_schema=False)
    async def transcript(request: Request) -> Response:
        result = await while_connected(request.receive, service.ask(await read_body(request)))
        return await asyncio.to_thread(JsonReply, result)
