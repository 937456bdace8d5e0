"""Answers a parsed OpenAI request, whole or as a stream."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Scope

from ...client.client import Client
from ...client.streams import Progress
from ...generation.offload import offloaded
from ...generation.request_output import LIGHT_COST, RequestOutput, are_light
from ...scheduler.request import Request
from ..json_writer import HOLE, around_holes
from ..protocol import OpenAIRequest
from ..replies import EventStream, JsonReply, frame, raise_if_failed, shortcut, while_connected
from .choices import Choice


def are_quick_to_parse(outputs: list[RequestOutput]) -> bool:
    """A parser may take as long over a token as a log-prob takes to show."""
    return are_light(outputs) and sum(len(output.token_ids) for output in outputs) <= LIGHT_COST


class _Usage:
    """A prompt counts once, however many samples it has."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._prompt = 0
        self._cached = 0
        self._completion = 0
        self._reasoning = 0
        self._counted: dict[int, int] = {}
        self._counted_reasoning: dict[int, int] = {}

    def add(self, output: RequestOutput, reasoning_tokens: int) -> None:
        if output.index not in self._counted and output.index % self._samples == 0:
            self._prompt += len(output.request.prompt)
            self._cached += output.last_delta.cached_tokens
        self._completion += len(output.token_ids) - self._counted.get(output.index, 0)
        self._counted[output.index] = len(output.token_ids)
        self._reasoning += reasoning_tokens - self._counted_reasoning.get(output.index, 0)
        self._counted_reasoning[output.index] = reasoning_tokens

    def as_dict(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._completion,
            "total_tokens": self._prompt + self._completion,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning},
            "reasoning_tokens": self._reasoning,  # SGLang's place for it
        }


@dataclass(kw_only=True)
class Exchange:
    client: Client
    body: OpenAIRequest
    rid: str
    requests: list[Request]
    choices: list[Choice]

    async def reply(self, caller: HttpRequest, kind: str, chunk_kind: str) -> Response:
        head = {
            "id": self.rid,
            "created": int(time.time()),
            "model": self.client.model_name,
            "system_fingerprint": self.client.ready.fingerprint,
        }
        if self.body.stream:
            # While a refusal can still have a status.
            self.client.check_room(len(self.requests))
            await self.client.check_grammars(self.requests)
            return EventStream(self._chunks(head | {"object": chunk_kind}, caller.scope))
        outputs = await while_connected(caller.receive, self.client.complete(self.requests))
        is_light = are_quick_to_parse(outputs) and not self.body.return_token_ids
        return await offloaded(is_light, self._whole, head | {"object": kind}, outputs)

    def _piece(self, output: RequestOutput, usage: _Usage) -> dict[str, Any]:
        raise_if_failed(output)
        choice = self.choices[output.index]
        piece = choice.piece(output, self.body.stream, self.body.return_token_ids)
        usage.add(output, choice.reasoning_tokens)
        return piece

    def _whole(self, head: dict[str, Any], outputs: list[RequestOutput]) -> Response:
        usage = _Usage(self.body.n)
        choices = [self._piece(output, usage) for output in outputs]
        metadata = {"weight_version": outputs[0].last_delta.weight_version}
        return JsonReply(
            head | {"choices": choices, "usage": usage.as_dict(), "metadata": metadata}
        )

    async def _chunks(self, head: dict[str, Any], scope: Scope) -> AsyncGenerator[Any, None]:
        options = self.body.stream_options
        usage = _Usage(self.body.n)

        def show(output: RequestOutput) -> dict[str, Any]:
            piece = self._piece(output, usage)
            so_far = usage.as_dict() if options.continuous_usage_stats else None
            return {**head, "choices": [piece], "usage": so_far}

        # If only the text differs between a choice's chunks, the JSON around it is kept.
        is_plain = not (
            options.continuous_usage_stats
            or self.body.return_token_ids
            or self.requests[0].params.return_logprob
        )
        forms: dict[int, list[str]] = {}

        def as_frame(output: RequestOutput) -> str:
            choice = self.choices[output.index]
            if form := forms.get(output.index):
                return f"data: {form[0]}{choice.text_json(output)}{form[1]}\n\n"
            chunk = show(output)
            if is_plain:
                piece = chunk["choices"][0] | {choice.text_key: HOLE}
                forms[output.index] = around_holes(chunk | {"choices": [piece]})
            return frame(chunk)

        progress = Progress(is_parsed=self.choices[0].is_parsed)
        stream = self.client.stream(self.requests, show, progress, shortcut(scope, as_frame))
        async with aclosing(stream) as chunks:
            async for chunk in chunks:
                yield chunk
        if options.include_usage:
            yield head | {"choices": [], "usage": usage.as_dict()}
