"""The base class of the readers, with what they are told and what they return."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .call_formats import ParsedCall
from .markers import Markers
from .scanner import Scanner, Waiting


class TextPart(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What a reader is told of an answer. The text of the user's messages never changes it."""

    tools: Collection[str] = ()  # that may be called
    in_reasoning: bool | None = None  # at its start; None leaves that to the model
    separate_reasoning: bool = True
    is_continued: bool = False
    has_grammar: bool = False
    is_formatted: bool = False  # its content follows a schema, so nothing in it is a tag


class Reader:
    """Parses one answer. The parts that it has returned are never taken back."""

    def __init__(self, markers: Markers, expected: Expected) -> None:
        self._markers = markers
        self._expected = expected
        self._scanner = Scanner()
        self._parts: list[TextPart | ParsedCall] = []
        self._parser = self._parse()
        self.reasoning_end = 0  # in characters, with the closing tag
        self.is_reasoning = False

    def read(self, piece: str, final: bool) -> list[TextPart | ParsedCall]:
        """Take the next piece of the marked text, and return the parts that it settles."""
        self._scanner.feed(piece, final)
        next(self._parser, None)
        parts = self._parts
        self._parts = []
        return parts

    def _parse(self) -> Waiting[None]:
        raise NotImplementedError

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
