"""Answers a parsed OpenAI request, whole or as a stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Receive

from ..frontend.client import Client
from ..frontend.request_output import RequestOutput
from ..scheduler.request import Request
from .openai_choices import Choice
from .protocol import OpenAIRequest
from .replies import EventStream, json_reply, raise_if_failed, while_connected


class _Usage:
    """A prompt counts once, however many samples it has."""

    def __init__(self) -> None:
        self._prompt = 0
        self._cached = 0
        self._completion = 0
        self._counted: dict[int, int] = {}

    def add(self, outputs: Iterable[RequestOutput]) -> dict[str, Any]:
        for output in outputs:
            if output.index not in self._counted and output.request.params.sample_index == 0:
                self._prompt += len(output.request.prompt)
                self._cached += output.last_delta.cached_tokens
            self._completion += len(output.token_ids) - self._counted.get(output.index, 0)
            self._counted[output.index] = len(output.token_ids)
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
        return await asyncio.to_thread(self._whole, head | {"object": kind}, outputs)

    def _whole(self, head: dict[str, Any], outputs: list[RequestOutput]) -> Response:
        for output in outputs:
            raise_if_failed(output)
        choices = [self.choices[output.index].piece(output, streamed=False) for output in outputs]
        usage = _Usage().add(outputs)
        metadata = {"weight_version": outputs[0].last_delta.weight_version}
        return json_reply(head | {"choices": choices, "usage": usage, "metadata": metadata})

    async def _chunks(self, head: dict[str, Any]) -> AsyncGenerator[Any, None]:
        options = self.body.stream_options
        usage = _Usage()
        async with aclosing(self.client.outputs(self.requests)) as outputs:
            async for output in outputs:
                raise_if_failed(output)
                piece = self.choices[output.index].piece(output, streamed=True)
                so_far = usage.add([output])
                shown = so_far if options.continuous_usage_stats else None
                yield head | {"choices": [piece], "usage": shown}
        if options.include_usage:
            yield head | {"choices": [], "usage": usage.add([])}
