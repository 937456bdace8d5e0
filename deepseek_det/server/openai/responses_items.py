"""Renders one answer as the items of a response, and as the events that build them."""

from typing import Any

from ...chat.conversation import ToolCall
from ...chat.parsers.answer import AnswerPart, digest
from ...chat.parsers.reader import CallEnd, TextPart
from ...generation.protocol import Json

_EVENTS = {"reasoning": "response.reasoning_text", "content": "response.output_text"}
_ARGUMENTS = "response.function_call_arguments"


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

    def _end_item(self, status: str = "completed") -> None:
        if not self._kind:
            return
        text = "".join(self._pieces)
        if self._kind == "arguments":
            name = self._item["name"]
            self._emit(f"{_ARGUMENTS}.done", item_id=self._item["id"], name=name, arguments=text)
            self._end(status=status, arguments=text)
        else:
            part = _part(self._kind, text)
            self._emit_text("done", text=text)
            self._emit_part("response.content_part.done", part=part)
            self._end(status=status, content=[part])
        self._kind = ""
        self._pieces = []

    def add(self, part: AnswerPart) -> None:
        if isinstance(part, CallEnd):
            self._end_item()
        elif isinstance(part, ToolCall):
            self._end_item("incomplete" if self._kind == "arguments" else "completed")
            self._begin("fc", type="function_call", call_id=part.id, name=part.name, arguments="")
            self._kind = "arguments"
            self.add(TextPart("arguments", part.arguments))
        elif part.kind == "arguments":
            self._pieces.append(part.text)
            self._emit(f"{_ARGUMENTS}.delta", item_id=self._item["id"], delta=part.text)
        else:
            if part.kind != self._kind:
                self._end_item("incomplete" if self._kind == "arguments" else "completed")
                self._begin_text(part.kind)
            self._pieces.append(part.text)
            self._emit_text("delta", delta=part.text)

    def finish(self, status: str) -> None:
        """End the last item. An answer with nothing in it becomes an empty message."""
        if not (self.done or self._kind):
            self._begin_text("content")
        self._end_item(status)
