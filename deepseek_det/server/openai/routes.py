"""OpenAI's routes for completions, chats and models."""

import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ...chat.chat import Chat
from ...client.client import Client
from ...config.validation import shown
from ...generation.protocol import OWN_NAMES
from .. import openapi
from ..bodies import read_body
from ..protocol import ChatRequest, CompletionRequest
from ..replies import json_reply
from .choices import ChatChoice, Choice, Echo, TextChoice
from .replies import Exchange
from .requests import chat_requests, completion_requests, tokenizer_of


def _completion(client: Client, fields: dict[str, Any]) -> Exchange:
    body = CompletionRequest.read(fields)
    tokenizer = tokenizer_of(client)
    rid, requests = completion_requests(client, body)
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    choices: list[Choice] = []
    for index, first in enumerate(requests[:: body.n]):
        echo = None
        if body.echo and isinstance(prompts[0], str):
            echo = Echo.of_text(tokenizer, first, prompts[index])
        elif body.echo:
            echo = Echo.of_ids(tokenizer, first)
        choices += [TextChoice(tokenizer, first, echo) for _ in range(body.n)]
    return Exchange(client=client, body=body, rid=rid, requests=requests, choices=choices)


def _chat(client: Client, chat: Chat, fields: dict[str, Any]) -> Exchange:
    body = ChatRequest.read(fields)
    tokenizer = tokenizer_of(client)
    made = chat_requests(client, chat, body, "chatcmpl-", OWN_NAMES, fields)
    choices: list[Choice] = [
        ChatChoice(tokenizer, answer, body.stream_reasoning) for answer in made.answers
    ]
    return Exchange(client=client, body=body, rid=made.rid, requests=made.requests, choices=choices)


def add_routes(app: FastAPI, client: Client, chat: Chat) -> None:
    card = {
        "id": client.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "deepseek-det",
        "root": client.model_name,
        "parent": None,
        "max_model_len": client.parser.longest,
    }

    @app.post("/v1/completions", openapi_extra=openapi.taking(CompletionRequest))
    async def completions(request: Request) -> Response:
        """Continue one prompt or a batch."""
        exchange = await client.prepare(await read_body(request), partial(_completion, client))
        return await exchange.reply(request, "text_completion", "text_completion")

    @app.post("/v1/chat/completions", openapi_extra=openapi.taking(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        """Answer a conversation."""
        exchange = await client.prepare(await read_body(request), partial(_chat, client, chat))
        return await exchange.reply(request, "chat.completion", "chat.completion.chunk")

    @app.get("/v1/models")
    async def models() -> Response:
        """A list of the one model that is served."""
        return json_reply({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """The served model, by its name."""
        if name != client.model_name:
            raise HTTPException(404, f"the model {shown(name)} is not served here")
        return json_reply(card)
