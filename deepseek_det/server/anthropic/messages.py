"""POST /v1/messages."""

from typing import Any

import msgspec

from ...chat.chat import Chat
from ...chat.chat_request import chat_samples
from ...chat.conversation import ToolCall
from ...chat.parsers.answer import AnswerPart, short_id
from ...chat.parsers.call_formats import as_object, json_object
from ...chat.parsers.reader import CallEnd
from ...generation.builder import RequestBuilder
from ...generation.protocol import Json
from ...generation.renderer import Renderer
from ...generation.request_output import RequestOutput, Update
from ..replies import raise_if_failed
from .request import MessagesRequest

# For each kind of text: the type of its delta, and the key that holds the text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}


class _Blocks:
    """Renders one answer as blocks, and as the events that build them."""

    def __init__(self) -> None:
        self.done: list[Json] = []
        self.events: list[Json] = []
        # These describe the block that is being written.
        self._block: Json = {}
        self._kind = ""
        self._pieces: list[str] = []

    def _emit(self, stage: str, **fields: Any) -> None:
        self.events.append({"type": f"content_block_{stage}", "index": len(self.done), **fields})

    def _begin(self, kind: str, **block: Any) -> None:
        self.end()
        self._kind = kind
        self._block = block
        self._emit("start", content_block=block)

    def _write(self, text: str) -> None:
        kind, key = _DELTAS[self._kind]
        self._pieces.append(text)
        self._emit("delta", delta={"type": kind, key: text})

    def add(self, part: AnswerPart) -> None:
        if isinstance(part, CallEnd):
            self.end()
        elif isinstance(part, ToolCall):
            self._begin("arguments", type="tool_use", id=part.id, name=part.name, input={})
            self._write(part.arguments)
        else:
            if part.kind == "reasoning" != self._kind:
                self._begin(part.kind, type="thinking", thinking="", signature="")
            elif part.kind == "content" != self._kind:
                self._begin(part.kind, type="text", text="")
            self._write(part.text)

    def end(self) -> None:
        if not self._kind:
            return
        text = "".join(self._pieces)
        fields: Json = {"text": text}
        if self._kind == "reasoning":
            # Clients send only signed thinking back. The server does not check the signature.
            fields = {"thinking": text, "signature": short_id(text)}
            self._emit("delta", delta={"type": "signature_delta", "signature": fields["signature"]})
        elif self._kind == "arguments":
            fields = {"input": as_object(text) if json_object(text) is None else msgspec.Raw(text)}
        self._emit("stop")
        self.done.append(self._block | fields)
        self._kind = ""
        self._pieces = []


def _usage(output: RequestOutput, output_tokens: int) -> Json:
    cached = output.last_delta.cached_tokens
    return {
        "input_tokens": len(output.request.prompt) - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }


class MessagesRenderer(Renderer):
    """A whole reply is made of a stream's blocks, so the two cannot differ."""

    names_events = True

    def __init__(self, builder: RequestBuilder, chat: Chat, fields: Json) -> None:
        body = MessagesRequest.read(fields)
        self._head = body.head(builder, "msg_") | {"type": "message", "role": "assistant"}
        request = chat_samples(
            builder,
            chat,
            body.conversation(chat),
            sampling=body,
            rid=self._head["id"],
            stream=body.stream,
            cache_salt=body.cache_salt,
            may_end_early=True,
        )
        super().__init__(request.samples)
        (self._parser,) = request.parsers
        self._blocks = _Blocks()

    def _message(self, output: RequestOutput, output_tokens: int, **fields: Any) -> Json:
        params = output.request.params
        noise = {"seed": params.seed, "sample_index": params.sample_index}
        return {**self._head, **noise, **fields, "usage": _usage(output, output_tokens)}

    def _ending(self, output: RequestOutput, reason: Json) -> Json:
        matched = reason.get("matched")
        if isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        name = "tool_use" if self._parser.call_count else "end_turn"
        if reason["type"] != "stop":
            asked = output.generation.sampling.max_new_tokens
            is_full = reason["type"] == "length" and len(output.token_ids) != asked
            name = "model_context_window_exceeded" if is_full else "max_tokens"
        return {"stop_reason": name, "stop_sequence": None}

    def whole(self, updates: list[Update]) -> Json:
        output = updates[0].output
        ending = self.events(updates[0])[-2]["delta"]
        fields = ending | output.weight_versions()
        return self._message(output, len(output.token_ids), content=self._blocks.done, **fields)

    def events(self, update: Update) -> list[Json]:
        output = update.output
        raise_if_failed(output)
        events: list[Json] = []
        self._blocks.events = events
        if update.is_first:  # only now is it known how many tokens were cached
            message = self._message(output, 0, content=[], stop_reason=None, stop_sequence=None)
            events.append({"type": "message_start", "message": message})
        for part in self._parser.read(update):
            self._blocks.add(part)
        if output.finish_reason:
            self._blocks.end()
            ending = self._ending(output, output.finish_reason)
            usage = _usage(output, len(output.token_ids))
            versions = output.weight_versions()
            events.append({"type": "message_delta", "delta": ending, "usage": usage, **versions})
            events.append({"type": "message_stop"})
        return events
