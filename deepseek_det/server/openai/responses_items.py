"""Renders one answer as the items of a response, and as the events that build them."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ...chat.conversation import ToolCall
from ...chat.parsers.answer import AnswerPart, short_id
from ...chat.parsers.call_formats import NAMESPACE_END, as_object, json_object
from ...chat.parsers.reader import CallEnd
from ...generation.protocol import Json
from .responses_tools import ClientTool, CustomInput

_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "content": "response.output_text"}
# For each kind of tool: the events of its calls, and the key that holds their text.
_CALL_EVENTS = {
    "function": ("response.function_call_arguments", "arguments"),
    "custom": ("response.custom_tool_call_input", "input"),
}


def _part(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class Items:
    def __init__(self, sample_digest: str, tools: Mapping[str, ClientTool]) -> None:
        self._sample = sample_digest
        self._tools = tools
        self.done: list[Json] = []
        self._events: list[Json] = []
        # These describe the item that is being written.
        self._item: Json = {}
        self._kind = ""  # of its text, or of its tool
        self._pieces: list[str] = []
        self._input: CustomInput | None = None

    def take_events(self) -> list[Json]:
        events = self._events
        self._events = []
        return events

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, "output_index": len(self.done), **fields})

    def _emit_text(self, stage: str, **fields: Any) -> None:
        if self._kind == "content":
            fields["logprobs"] = []
        self._emit_part(f"{_TEXT_EVENTS[self._kind]}.{stage}", **fields)

    def _emit_part(self, kind: str, **fields: Any) -> None:
        self._emit(kind, item_id=self._item["id"], content_index=0, **fields)

    def _begin(self, kind: str, prefix: str, **fields: Any) -> None:
        # A call that anything but its own end follows was malformed.
        self._end("completed" if self._kind in _TEXT_EVENTS else "incomplete")
        self._kind = kind
        name = f"{prefix}_{short_id(self._sample, len(self.done))}"
        self._item = {"id": name, "status": "in_progress", **fields}
        self._emit("response.output_item.added", item=self._item)

    def _begin_text(self, kind: str) -> None:
        if kind == "reasoning":
            self._begin(kind, "rs", type="reasoning", summary=[], content=[])
        else:
            self._begin(kind, "msg", type="message", role="assistant", content=[])
        self._emit_part("response.content_part.added", part=_part(kind, ""))

    def _begin_call(self, call: ToolCall) -> None:
        kind = self._tools[call.name].kind
        namespace, _, name = call.name.rpartition(NAMESPACE_END)
        names = {"call_id": call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        self._input = CustomInput(call.arguments) if kind == "custom" else None
        if kind == "function":
            self._begin(kind, "fc", type="function_call", **names, arguments="")
        elif kind == "custom":
            self._begin(kind, "ctc", type="custom_tool_call", **names, input="")
        else:
            fields = {"call_id": call.id, "execution": "client", "arguments": {}}
            self._begin(kind, "tsc", type="tool_search_call", **fields)

    def _write_call(self, arguments: str) -> None:
        text = self._input.read(arguments) if self._input else arguments
        self._pieces.append(text)
        if text and self._kind in _CALL_EVENTS:
            self._emit(f"{_CALL_EVENTS[self._kind][0]}.delta", item_id=self._item["id"], delta=text)

    def _end(self, status: str) -> None:
        if not self._kind:
            return
        text = "".join(self._pieces)
        fields: Json
        if self._kind in _TEXT_EVENTS:
            fields = {"content": [_part(self._kind, text)]}
            self._emit_text("done", text=text)
            self._emit_part("response.content_part.done", part=fields["content"][0])
        elif self._kind in _CALL_EVENTS:
            events, key = _CALL_EVENTS[self._kind]
            fields = {key: text}
            self._emit(
                f"{events}.done", item_id=self._item["id"], name=self._item["name"], **fields
            )
        else:
            is_object = json_object(text) is not None
            fields = {"arguments": msgspec.Raw(text) if is_object else as_object(text)}
        item = self._item | {"status": status} | fields
        self._emit("response.output_item.done", item=item)
        self.done.append(item)
        self._kind = ""
        self._pieces = []

    def add(self, part: AnswerPart) -> None:
        if isinstance(part, CallEnd):
            self._end("completed")
        elif isinstance(part, ToolCall):
            self._begin_call(part)
            self._write_call(part.arguments)
        elif part.kind == "arguments":
            self._write_call(part.text)
        else:
            if part.kind != self._kind:
                self._begin_text(part.kind)
            self._pieces.append(part.text)
            self._emit_text("delta", delta=part.text)

    def finish(self, status: str) -> None:
        """End the last item. An answer with nothing in it becomes an empty message."""
        if not (self.done or self._kind):
            self._begin_text("content")
        self._end(status if self._kind in _TEXT_EVENTS else "incomplete")
