"""Answers a parsed OpenAI request, whole or as a stream."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Receive

from ..frontend.client import Client
from ..frontend.offload import offloaded
from ..frontend.request_output import RequestOutput, are_light
from ..scheduler.request import Request
from .openai_choices import Choice
from .protocol import OpenAIRequest
from .replies import EventStream, JsonReply, raise_if_failed, while_connected


class _Usage:
    """A prompt counts once, however many samples it has."""

    def __init__(self) -> None:
        self._prompt = 0
        self._cached = 0
        self._completion = 0
        self._counted: dict[int, int] = {}

    def add(self, output: RequestOutput) -> None:
        if output.index not in self._counted and output.request.params.sample_index == 0:
            self._prompt += len(output.request.prompt)
            self._cached += output.last_delta.cached_tokens
        self._completion += len(output.token_ids) - self._counted.get(output.index, 0)
        self._counted[output.index] = len(output.token_ids)

    def as_dict(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._completion,
            "total_tokens": self._prompt + self._completion,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }


@dataclass(kw_only=True)
class Exchange:
    client: Client
    body: OpenAIRequest
    rid: str
    requests: list[Request]
    choices: list[Choice]

    async def reply(self, receive: Receive, kind: str, chunk_kind: str) -> Response:
        head = {
            "id": self.rid,
            "created": int(time.time()),
            "model": self.client.model_name,
            "system_fingerprint": self.client.ready.fingerprint,
        }
        if self.body.stream:
            self.client.check_room(len(self.requests))  # while a refusal can still have a status
            return EventStream(self._chunks(head | {"object": chunk_kind}))
        outputs = await while_connected(receive, self.client.complete(self.requests))
        return await offloaded(are_light(outputs), self._whole, head | {"object": kind}, outputs)

    def _whole(self, head: dict[str, Any], outputs: list[RequestOutput]) -> Response:
        usage = _Usage()
        for output in outputs:
            raise_if_failed(output)
            usage.add(output)
        choices = [self.choices[output.index].piece(output, streamed=False) for output in outputs]
        metadata = {"weight_version": outputs[0].last_delta.weight_version}
        return JsonReply(
            head | {"choices": choices, "usage": usage.as_dict(), "metadata": metadata}
        )

    async def _chunks(self, head: dict[str, Any]) -> AsyncGenerator[Any, None]:
        options = self.body.stream_options
        usage = _Usage()

        def show(output: RequestOutput) -> dict[str, Any]:
            raise_if_failed(output)
            piece = self.choices[output.index].piece(output, streamed=True)
            usage.add(output)
            so_far = usage.as_dict() if options.continuous_usage_stats else None
            return {**head, "choices": [piece], "usage": so_far}

        async with aclosing(self.client.stream(self.requests, show)) as chunks:
            async for chunk in chunks:
                yield chunk
        if options.include_usage:
            yield head | {"choices": [], "usage": usage.as_dict()}
