"""POST /v1/messages/count_tokens."""

from fastapi import FastAPI, Request, Response

from ...chat.chat import Chat
from ...client.client import Client
from ...generation.offload import body_cost, offloaded
from ...generation.protocol import Json
from ..bodies import read_body
from ..native.routes import countable_ids
from ..openapi import taking
from ..replies import json_reply
from .request import MessagesRequest


def add_routes(app: FastAPI, client: Client, chat: Chat) -> None:
    def count(fields: Json) -> int:
        conversation = MessagesRequest.read(fields).conversation(chat)
        prompt = chat.prompt(conversation, client.builder.longest_text)
        return len(countable_ids(client.builder, "messages", prompt.text, False, prompt.quoted))

    @app.post("/v1/messages/count_tokens", openapi_extra=taking(MessagesRequest))
    async def count_tokens(request: Request) -> Response:
        """Count the tokens of the prompt that /v1/messages would make."""
        fields = await read_body(request)
        return json_reply({"input_tokens": await offloaded(body_cost(fields), count, fields)})
