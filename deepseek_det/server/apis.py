"""The routes that generate. Each is a `Renderer` that is made from the route's body."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fastapi import FastAPI, Request, Response

from ..chat.chat import Chat
from ..client.client import Client
from ..generation.builder import RequestBuilder
from ..generation.native_reply import GenerateRenderer
from ..generation.native_request import GenerateRequest
from ..generation.protocol import Body, Json
from ..generation.renderer import Renderer
from ..generation.request_output import Update
from .anthropic.errors import ANTHROPIC
from .anthropic.messages import MessagesRenderer
from .anthropic.request import MessagesRequest
from .openai.chat import ChatRenderer, ChatRequest
from .openai.completions import CompletionRenderer, CompletionRequest
from .openai.errors import OPENAI
from .openai.responses import ResponsesRenderer
from .openai.responses_request import ResponsesRequest
from .openapi import taking
from .replies import Dialect, answer, raise_if_failed


class _Generate(GenerateRenderer):
    def __init__(self, builder: RequestBuilder, chat: Chat, body: Json) -> None:
        super().__init__(builder, body)

    def whole(self, updates: list[Update]) -> object:
        if not self.is_list:  # in a list, a failed answer says so and spares the others
            raise_if_failed(updates[0].output)
        return super().whole(updates)


class Api(NamedTuple):
    read: Callable[[RequestBuilder, Chat, Json], Renderer]
    body: type[Body]
    summary: str
    methods: tuple[str, ...] = ("POST",)
    dialect: Dialect = OPENAI


APIS = {
    "/generate": Api(_Generate, GenerateRequest, "Continue one prompt or a batch", ("POST", "PUT")),
    "/v1/completions": Api(CompletionRenderer, CompletionRequest, "Continue one prompt or a batch"),
    "/v1/chat/completions": Api(ChatRenderer, ChatRequest, "Answer a conversation"),
    "/v1/responses": Api(ResponsesRenderer, ResponsesRequest, "Answer a conversation of items"),
    "/v1/messages": Api(
        MessagesRenderer, MessagesRequest, "Answer a conversation of blocks", dialect=ANTHROPIC
    ),
}


def dialect_of(path: str) -> Dialect:
    """Return the dialect of the API at or above a path. The server's own routes have OpenAI's."""
    own = (api.dialect for root, api in APIS.items() if f"{path}/".startswith(f"{root}/"))
    return next(own, OPENAI)


def add_routes(app: FastAPI, client: Client, chat: Chat) -> None:
    def add(path: str, api: Api, method: str) -> None:
        @app.api_route(path, methods=[method], summary=api.summary, openapi_extra=taking(api.body))
        async def generate(request: Request) -> Response:
            return await answer(
                request, client, partial(api.read, client.builder, chat), api.dialect
            )

    for path, api in APIS.items():
        for method in api.methods:
            add(path, api, method)
