"""Renders one answer as the items of a response, and as the events that build them."""

from typing import Any

from ...chat.conversation import ToolCall
from ...chat.parsers.answer import digest
from ...chat.parsers.reader import TextPart
from ...generation.protocol import Json

_EVENTS = {"reasoning": "response.reasoning_text", "content": "response.output_text"}


def _part(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class Items:
    def __init__(self, prompt_digest: str, seed: int, sample_index: int) -> None:
        self._sample = digest(prompt_digest, seed, sample_index)
        self.done: list[Json] = []
        self._events: list[Json] = []
        # These describe the text item that is being written.
        self._item: Json = {}
        self._kind = ""
        self._pieces: list[str] = []

    def take_events(self) -> list[Json]:
        events = self._events
        self._events = []
        return events

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, "output_index": len(self.done), **fields})

    def _emit_text(self, stage: str, **fields: Any) -> None:
        if self._kind == "content":
            fields["logprobs"] = []
        self._emit_part(f"{_EVENTS[self._kind]}.{stage}", **fields)

    def _emit_part(self, kind: str, **fields: Any) -> None:
        self._emit(kind, item_id=self._item["id"], content_index=0, **fields)

    def _begin(self, prefix: str, **fields: Any) -> None:
        name = f"{prefix}_{digest(self._sample, len(self.done))}"
        self._item = {"id": name, "status": "in_progress", **fields}
        self._emit("response.output_item.added", item=self._item)

    def _end(self, **fields: Any) -> None:
        item = self._item | fields
        self._emit("response.output_item.done", item=item)
        self.done.append(item)

    def _begin_text(self, kind: str) -> None:
        if kind == "reasoning":
            self._begin("rs", type="reasoning", summary=[], content=[])
        else:
            self._begin("msg", type="message", role="assistant", content=[])
        self._kind = kind
        self._emit_part("response.content_part.added", part=_part(kind, ""))

    def _end_text(self, status: str = "completed") -> None:
        if not self._kind:
            return
        text = "".join(self._pieces)
        part = _part(self._kind, text)
        self._emit_text("done", text=text)
        self._emit_part("response.content_part.done", part=part)
        self._end(status=status, content=[part])
        self._kind = ""
        self._pieces = []

    def add(self, part: TextPart | ToolCall) -> None:
        if isinstance(part, ToolCall):
            self._end_text()
            self._call(part)
            return
        if part.kind != self._kind:
            self._end_text()
            self._begin_text(part.kind)
        self._pieces.append(part.text)
        self._emit_text("delta", delta=part.text)

    def _call(self, call: ToolCall) -> None:
        self._begin("fc", type="function_call", call_id=call.id, name=call.name, arguments="")
        item_id = self._item["id"]
        events = "response.function_call_arguments"
        self._emit(f"{events}.delta", item_id=item_id, delta=call.arguments)
        self._emit(f"{events}.done", item_id=item_id, name=call.name, arguments=call.arguments)
        self._end(status="completed", arguments=call.arguments)

    def finish(self, status: str) -> None:
        """End the last item. An answer with nothing in it becomes an empty message."""
        if not (self.done or self._kind):
            self._begin_text("content")
        self._end_text(status)
