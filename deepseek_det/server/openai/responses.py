"""POST /v1/responses. Nothing is stored: a request brings its whole conversation."""

import itertools
import time

from ...chat.chat import Chat
from ...chat.chat_request import chat_samples
from ...chat.parsers.answer import short_id
from ...chat.tools import check_json
from ...generation.builder import RequestBuilder
from ...generation.offload import LOOP_COST, size_of
from ...generation.protocol import Json
from ...generation.renderer import Renderer
from ...generation.request_output import RequestOutput, Update
from ..replies import raise_if_failed
from .responses_items import Items
from .responses_request import ResponsesRequest


def _echoed(body: ResponsesRequest, fields: Json) -> Json:
    """Return the settings that a response repeats."""
    choice = body.tool_choice
    form: Json = {"type": body.text.format.type}
    if body.text.format.schema_ is not None:
        form |= {"name": body.text.format.name, "schema": body.text.format.schema_}
    return {
        "instructions": body.instructions or None,
        "max_output_tokens": body.max_new_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": None,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": False,
        "text": {"format": form},
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "tools": fields.get("tools") or [],
        "truncation": body.truncation,
    }


class ResponsesRenderer(Renderer):
    """A whole reply is the last event of a stream, so the two cannot differ."""

    names_events = True

    def __init__(self, builder: RequestBuilder, chat: Chat, fields: Json) -> None:
        body = ResponsesRequest.read(fields)
        check_json(fields.get("tools"), "tools", builder.longest_text)  # they are repeated
        head = body.head(builder, "resp_")
        request = chat_samples(
            builder,
            chat,
            body.conversation(),
            sampling=body,
            rid=head["id"],
            stream=body.stream,
            cache_salt=body.cache_salt,
        )
        super().__init__(request.samples)
        (self._parser,) = request.parsers
        self._tools = body.client_tools
        self._items: Items
        self._numbers = itertools.count()
        params = self.samples[0].request.params
        self._response: Json = head | {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "seed": params.seed,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **_echoed(body, fields),
        }

    def _numbered(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    def _usage(self, output: RequestOutput) -> Json:
        prompt = len(output.request.prompt)
        cached = output.last_delta.cached_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": len(output.token_ids),
            "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens},
            "total_tokens": prompt + len(output.token_ids),
        }

    def whole(self, updates: list[Update]) -> object:
        return self.events(updates[0])[-1]["response"]

    def opening(self) -> list[Json]:
        kinds = ("response.created", "response.in_progress")
        return self._numbered([{"type": kind, "response": self._response} for kind in kinds])

    def events(self, update: Update) -> list[Json]:
        output = update.output
        params = output.request.params
        raise_if_failed(output)
        if update.is_first:
            sample = short_id(self._parser.prompt_digest, params.seed, params.sample_index)
            self._items = Items(sample, self._tools)
        for part in self._parser.read(update):
            self._items.add(part)
        if output.finish_reason is None:
            return self._numbered(self._items.take_events())
        ending = output.finish_reason["type"]
        status = "completed" if ending == "stop" else "incomplete"
        self._items.finish(status)
        response = self._response | {
            "status": "cancelled" if ending == "abort" else status,
            "incomplete_details": {"reason": "max_output_tokens"} if ending == "length" else None,
            "output": self._items.done,
            "usage": self._usage(output),
            "seed": params.seed,
            "sample_index": params.sample_index,
            **output.weight_versions(),
        }
        last = {"type": f"response.{status}", "response": response}
        return self._numbered([*self._items.take_events(), last])

    def failure(self, error: Json) -> list[Json]:
        cause = {"code": "server_error", "message": error["error"]["message"]}
        response = self._response | {"status": "failed", "error": cause}
        return self._numbered([{"type": "response.failed", "response": response}])

    def cost(self, update: Update) -> int:
        echoed = size_of(self._response, LOOP_COST, 64) if update.output.finish_reason else 0
        return update.cost + echoed
