"""POST /v1/responses. Nothing is stored: a request brings its whole conversation."""

import itertools
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.types import Scope

from ...chat.chat import Chat
from ...client.client import Client
from ...client.streams import Progress
from ...errors import EngineError, RequestError
from ...generation.offload import offloaded
from ...generation.request_output import RequestOutput
from .. import openapi
from ..bodies import read_body
from ..json_writer import fits_one_piece
from ..protocol import ChatRequest
from ..replies import EventStream, JsonReply, frame, raise_if_failed, shortcut, while_connected
from .replies import are_quick_to_parse
from .requests import chat_requests
from .responses_items import Items, Json
from .responses_protocol import NAMES, ResponsesRequest


def _opening(event: Json) -> str:
    return f"event: {event['type']}\ndata: "


class _NamedEvents(EventStream):
    def opening(self, event: Any) -> str:
        return _opening(event)


def _echoed(body: ResponsesRequest) -> Json:
    """The settings that a response repeats."""
    choice = body.tool_choice
    form: Json = {"type": body.text.format.type}
    if body.text.format.schema_ is not None:
        form |= {"name": body.text.format.name, "schema": body.text.format.schema_}
    return {
        "instructions": body.instructions or None,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": None,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": False,
        "text": {"format": form},
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
        "tools": [{"type": "function", **tool.given} for tool in body.tools],
        "truncation": body.truncation,
    }


class _Exchange:
    def __init__(self, client: Client, chat: Chat, fields: Json) -> None:
        body = ResponsesRequest.read(fields)
        as_chat = body.as_chat()
        made = chat_requests(
            client, chat, ChatRequest.read(as_chat, NAMES), "resp_", NAMES, as_chat
        )
        params = made.requests[0].params
        self._client = client
        self._is_streamed = body.stream
        self._requests = made.requests
        self._answer = made.answers[0]
        self._items = Items(made.prompt_digest, params.seed)
        self._numbers = itertools.count()
        self._response = {
            "id": made.rid,
            "object": "response",
            "created_at": int(time.time()),
            "model": client.model_name,
            "system_fingerprint": client.ready.fingerprint,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "seed": params.seed,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **_echoed(body),
        }

    async def reply(self, request: Request) -> Response:
        if self._is_streamed:
            # While a refusal can still have a status.
            self._client.check_room(1)
            await self._client.check_grammars(self._requests)
            return _NamedEvents(self._numbered_events(request.scope))
        outputs = await while_connected(request.receive, self._client.complete(self._requests))
        is_light = are_quick_to_parse(outputs) and fits_one_piece(self._response)
        return await offloaded(is_light, self._whole, outputs[0])

    def _whole(self, output: RequestOutput) -> Response:
        return JsonReply(self._new_events(output)[-1]["response"])

    def _usage(self, output: RequestOutput) -> Json:
        prompt = len(output.request.prompt)
        cached = output.last_delta.cached_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": len(output.token_ids),
            "output_tokens_details": {"reasoning_tokens": self._answer.reasoning_tokens},
            "total_tokens": prompt + len(output.token_ids),
        }

    def _new_events(self, output: RequestOutput) -> list[Json]:
        raise_if_failed(output)
        for part in self._answer.read(output):
            self._items.add(part)
        if output.finish_reason is None:
            return self._items.take_events()
        ending = output.finish_reason["type"]
        status = "completed" if ending == "stop" else "incomplete"
        self._items.finish(status)
        response = self._response | {
            "status": "cancelled" if ending == "abort" else status,
            "incomplete_details": {"reason": "max_output_tokens"} if ending == "length" else None,
            "output": self._items.done,
            "usage": self._usage(output),
            "sample_index": output.request.params.sample_index,
            "weight_version": output.last_delta.weight_version,
        }
        return [*self._items.take_events(), {"type": f"response.{status}", "response": response}]

    def _numbered(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._numbers)}

    def _new_frames(self, output: RequestOutput) -> str:
        events = self._new_events(output)
        return "".join(frame(self._numbered(event), _opening(event)) for event in events)

    async def _events(self, scope: Scope) -> AsyncGenerator[list[Json], None]:
        stages = ("created", "in_progress")
        yield [{"type": f"response.{stage}", "response": self._response} for stage in stages]
        progress = Progress(is_parsed=True)
        direct = shortcut(scope, self._new_frames)
        stream = self._client.stream(self._requests, self._new_events, progress, direct)
        try:
            async with aclosing(stream) as steps:
                async for events in steps:
                    yield events
        except (RequestError, EngineError) as error:
            failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
            yield [{"type": "response.failed", "response": self._response | failure}]

    async def _numbered_events(self, scope: Scope) -> AsyncGenerator[Json, None]:
        async with aclosing(self._events(scope)) as steps:
            async for events in steps:
                for event in events:
                    yield self._numbered(event)


def add_routes(app: FastAPI, client: Client, chat: Chat) -> None:
    @app.post("/v1/responses", openapi_extra=openapi.taking(ResponsesRequest))
    async def responses(request: Request) -> Response:
        """Answer a conversation that is given as items."""
        exchange = await client.prepare(await read_body(request), partial(_Exchange, client, chat))
        return await exchange.reply(request)
