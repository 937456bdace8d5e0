"""Routes that report on the server: health, load, and what it runs."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from fastapi import FastAPI, Request, Response

from ..chat.chat import Chat
from ..client import info
from ..client.client import Client, QueueFull
from ..errors import EngineError
from ..generation.native_request import generate_samples
from ..generation.protocol import Body, refusal
from ..version import __version__
from . import openapi
from .replies import json_reply, raise_if_failed

STUCK_SECONDS = 60  # a long prefill on a CPU, or a kernel's first compilation, takes tens of them
PROBE_SECONDS = 20
PROBE = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1, "temperature": 0}}


class LoadQuery(Body):
    audit: Literal["true", "false"] = "false"


class LoadsQuery(Body):
    include: Literal["core", "all"] = "all"  # there is only the core section
    dp_rank: str | None = None  # default: all
    format: Literal["json"] = "json"


class _Pulse:
    """Tells whether the engine still answers, without waiting for it.

    Each check sends a query, or fails if the last one has gone unanswered for too long. An engine
    that is loading weights does answer.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._asked = 0.0
        self._call: asyncio.Task[None] | None = None

    async def _ask(self) -> None:
        with suppress(EngineError):
            await self._client.load()

    def check(self) -> None:
        if self._client.failure:
            raise EngineError(self._client.failure)
        if self._call is None or self._call.done():
            self._call = asyncio.create_task(self._ask())
            self._asked = time.monotonic()
        elif time.monotonic() - self._asked > STUCK_SECONDS:
            raise EngineError(f"the engine has not answered for {STUCK_SECONDS} s")


async def _probe(client: Client) -> None:
    """Generate one token, unless requests are running: their steps show that the engine works."""
    if client.recorder:
        await client.recorder.check()
    load = await client.load()
    if load["paused"] or load["memory_released"]:
        raise EngineError("generation is paused, or the memory is released")
    if not load["running"]:
        (probe,) = generate_samples(replace(client.builder, preferred={}), PROBE)
        with suppress(QueueFull):
            raise_if_failed(*await client.complete([probe._replace(is_recorded=False)]))


def add_routes(app: FastAPI, client: Client, chat: Chat) -> None:
    pulse = _Pulse(client)

    @app.get("/health")
    async def health() -> Response:
        """Answer 200 at once, however long the queue.

        The status is 503 while the engine starts, stops, is stuck or is dead, and 507 while
        --transcript-dir takes no answers.
        """
        pulse.check()
        if client.recorder:
            await client.recorder.check()
        return Response()

    @app.get("/health_generate")
    async def health_generate() -> Response:
        """Answer 200 once the engine is seen to generate."""
        try:
            await asyncio.wait_for(_probe(client), PROBE_SECONDS)
        except (TimeoutError, EngineError) as error:
            raise EngineError(
                str(error) or f"the engine generated nothing for {PROBE_SECONDS} s"
            ) from None
        return Response()

    @app.get("/get_load", openapi_extra=openapi.asking(LoadQuery))
    async def get_load(request: Request) -> Response:
        """Report the requests and KV slots in use. With `audit`, count leaked slots if idle."""
        audit = LoadQuery.read({"audit": request.query_params.get("audit")}).audit == "true"
        entries = [
            {
                "dp_rank": rank,
                "num_reqs": load["running"] + load["waiting"],
                "num_waiting_reqs": load["waiting"],
                "num_tokens": load["used_tokens"],
                **load,
            }
            for rank, load in enumerate(info.by_dp_rank(await client.load(audit=audit)))
        ]
        return json_reply(entries)

    @app.get("/v1/loads", openapi_extra=openapi.asking(LoadsQuery))
    async def loads(request: Request) -> Response:
        """Report the load under the names of SGLang's later releases."""
        wanted = LoadsQuery.read(dict(request.query_params)).dp_rank
        args = client.ready.args
        if wanted not in (None, *map(str, range(args.dp_size))):
            raise refusal("dp_rank", f"must be from 0 to {args.dp_size - 1}", wanted)
        capacity = client.ready.max_total_tokens
        entries = [
            {
                "dp_rank": rank,
                "num_running_reqs": load["running"],
                "num_waiting_reqs": load["waiting"],
                "num_used_tokens": load["used_tokens"],
                "max_total_num_tokens": capacity,
                "token_usage": load["used_tokens"] / capacity,
                "gen_throughput": load["throughput"],
                "max_running_requests": args.max_running_requests // args.dp_size,
            }
            for rank, load in enumerate(info.by_dp_rank(await client.load()))
            if wanted in (None, str(rank))
        ]
        return json_reply({"version": __version__, "loads": entries})

    @app.get("/weight_version")
    @app.get("/get_weight_version")
    async def weight_version() -> Response:
        """Report the label of the current weights."""
        return json_reply({"weight_version": (await client.load())["weight_version"]})

    @app.get("/get_model_info")
    @app.get("/model_info")
    async def model_info() -> Response:
        """Report the model, its current weights' version and the numerics fingerprint."""
        return json_reply(await info.model_info(client) | chat.parsers._asdict())

    @app.get("/get_server_info")
    @app.get("/server_info")
    async def server_info() -> Response:
        """Report every flag as it was resolved, the limits, and the fingerprint's parts."""
        return json_reply(await info.server_info(client) | chat.parsers._asdict())
