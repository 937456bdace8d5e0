"""Puts the routes together, and words every refusal as its route's API does."""

from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..chat.chat import Chat
from ..client.client import Client
from ..version import __version__
from . import apis, controls, openapi, status, traces, transcripts
from .anthropic import count_tokens
from .native import routes as native
from .openai import models
from .replies import PLAIN_SEND, STATUSES, status_of


async def _refuse(request: Request, error: Exception) -> Response:
    dialect = apis.dialect_of(request.scope["path"])
    if isinstance(error, HTTPException):
        return dialect.refuse(error.status_code, error.detail, error.headers)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)  # no one reads it
    return dialect.refuse(status_of(error), error)


class _App(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The app's layers wrap `send` to see whether a reply has begun, which a stream's has.
        scope[PLAIN_SEND] = send
        await super().__call__(scope, receive, send)


def make_app(client: Client, chat: Chat) -> FastAPI:
    """Return the app of a client that has started."""
    # The pages at /docs and /redoc would load scripts from other hosts.
    app = _App(title="deepseek-det", version=__version__, docs_url=None, redoc_url=None)
    for kind in (*STATUSES, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.openapi = partial(openapi.describe, app)  # type: ignore[method-assign]
    apis.add_routes(app, client, chat)
    native.add_routes(app, client, chat)
    count_tokens.add_routes(app, client, chat)
    models.add_routes(app, client)
    status.add_routes(app, client, chat)
    controls.add_routes(app, client)
    traces.add_routes(app, client)
    transcripts.add_routes(app, transcripts.TranscriptService(client, chat))
    if client.args.enable_metrics:
        from . import metrics  # nothing else needs prometheus_client

        metrics.add_routes(app, client)
    return app
