"""GET /v1/models."""

import time

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException

from ...client.client import Client
from ...config.validation import shown
from ..replies import json_reply


def add_routes(app: FastAPI, client: Client) -> None:
    card = {
        "id": client.args.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "deepseek-det",
        "root": client.args.model_name,
        "parent": None,
        "max_model_len": client.builder.longest,
    }

    @app.get("/v1/models")
    async def models() -> Response:
        """List the one model that is served."""
        return json_reply({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Describe the served model, by its name."""
        if name != card["id"]:
            raise HTTPException(404, f"the model {shown(name)} is not served here")
        return json_reply(card)
