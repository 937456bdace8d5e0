"""The native routes."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from ..errors import EngineError, RequestError
from ..frontend.client import Client
from ..version import __version__


def make_app(client: Client) -> FastAPI:
    app = FastAPI(title="deepseek-det", version=__version__)

    @app.exception_handler(RequestError)
    @app.exception_handler(EngineError)
    async def refuse(request: Request, error: Exception) -> Response:
        return JSONResponse({"error": {"message": str(error)}}, 400 if isinstance(error, RequestError) else 503)

    @app.post("/generate")
    @app.put("/generate")
    async def generate(request: Request) -> Response:
        try:
            body = json.loads(await request.body())
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the body is not valid JSON: {error}") from None
        questions, is_list = await client.parse(body)
        if body.get("stream"):
            raise RequestError("stream is not supported")
        results = [answer.as_dict() for answer in await client.complete(questions)]
        return JSONResponse(results if is_list else results[0])

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if client.failure else 200)

    @app.get("/flush_cache")
    @app.post("/flush_cache")
    async def flush_cache() -> Response:
        await client.call("flush_cache")
        return PlainTextResponse("Cache flushed.\n")

    @app.get("/model_info")
    @app.get("/get_model_info")
    async def model_info() -> dict[str, Any]:
        return await client.model_info()

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info() -> dict[str, Any]:
        return await client.server_info()

    return app
