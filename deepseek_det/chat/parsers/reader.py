"""The base class of the parsers of an answer's text, and the parts that they return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...generation.schemas import Schema
from .call_formats import ParsedCall
from .markers import Markers
from .scanner import Scanner, Waiting

LONG_CALL = 512  # characters of arguments, beyond which a call is sent before its end


class TextPart(NamedTuple):
    kind: Literal["reasoning", "content", "arguments"]  # the last goes on with the latest call
    text: str


class CallEnd:
    """Says that the latest call is complete. A long one that is cut short or malformed has none."""


Part = TextPart | ParsedCall | CallEnd


class HeldCall:
    """Holds a call back while it is short, so that a malformed one can still become text."""

    def __init__(self, call: ParsedCall, is_offered: bool, send: Callable[[Part], None]) -> None:
        self.name = call.name
        self.is_sent = False
        self._call = call
        self._is_offered = is_offered
        self._send = send
        self._arguments = ""

    def _start(self) -> None:
        self.is_sent = True
        self._send(self._call._replace(arguments=self._arguments[:LONG_CALL]))
        self.add(self._arguments[LONG_CALL:])

    def add(self, arguments: str) -> None:
        if self.is_sent and arguments:
            self._send(TextPart("arguments", arguments))
        elif self._is_offered and not self.is_sent:
            self._arguments += arguments
            if len(self._arguments) > LONG_CALL:
                self._start()

    def finish(self) -> bool:
        """End a call that is well formed, and return whether it names a tool."""
        if self._is_offered:
            if not self.is_sent:
                self._start()
            self._send(CallEnd())
        return self._is_offered


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What a reader is told of an answer. The text of the user's messages never changes it."""

    tools: Mapping[str, Schema] = field(default_factory=dict)  # the parameters of each
    in_reasoning: bool | None = None  # at its start; None leaves that to the model
    separate_reasoning: bool = True
    is_continued: bool = False
    is_formatted: bool = False  # its content follows a schema, so nothing in it is a tag


class Reader:
    """Parses one answer. The parts that it has returned are never taken back."""

    def __init__(self, markers: Markers, expected: Expected) -> None:
        self._markers = markers
        self._expected = expected
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._parser = self._parse()
        self.reasoning_end = 0  # in characters, with the closing tag
        self.is_reasoning = False

    def read(self, piece: str, final: bool) -> list[Part]:
        """Take the next piece of the marked text, and return the parts that it settles."""
        self._scanner.feed(piece, final)
        next(self._parser, None)
        parts = self._parts
        self._parts = []
        return parts

    def _parse(self) -> Waiting[None]:
        raise NotImplementedError

    def _send(self, part: Part) -> None:
        self._parts.append(part)

    def _hold(self, name: str, number: int | None = None) -> HeldCall:
        return HeldCall(ParsedCall(name, "", number), name in self._expected.tools, self._send)

    def _add(self, kind: Literal["reasoning", "content"], text: str) -> None:
        if text:
            self._parts.append(TextPart(kind, self._markers.spelled(text)))

    def _content(self, text: str) -> None:
        self._add("content", text)

    def _reasoning(self, text: str) -> None:
        self._add("reasoning" if self._expected.separate_reasoning else "content", text)

    def _end_reasoning(self) -> None:
        self.is_reasoning = False
        self.reasoning_end = self._scanner.position
