"""Reads answers that put their reasoning in `<think>` tags, and their calls in a `CallFormat`."""

import re

from ..reasoning import CLOSE, OPEN, ThinkStyle
from .call_formats import CallFormat, ParsedCall
from .markers import Markers
from .reader import Expected, Reader
from .scanner import Waiting

_ESCAPE = re.compile(r"\\.", re.DOTALL)


class TaggedReader(Reader):
    def __init__(
        self,
        markers: Markers,
        expected: Expected,
        style: ThinkStyle | None,
        calls: CallFormat | None,
    ) -> None:
        super().__init__(markers, expected)
        self._style = style
        self._format = calls if expected.tools else None
        # White space is held back, since it is dropped if it stands next to a call.
        self._gap: list[str] = []
        self._follows_text = False
        self._has_called = False

    def _parse(self) -> Waiting[None]:
        if self._style:
            yield from self._thinking(self._style)
        if self._format:
            yield from self._text_and_calls(self._format)
        else:
            self._content("".join(self._gap))
            yield from self._scanner.until([], self._content)

    def _tag(self, tag: str) -> None:
        if not self._expected.separate_reasoning:
            self._content(tag)

    def _thinking(self, style: ThinkStyle) -> Waiting[None]:
        scanner = self._scanner
        self.is_reasoning = bool(self._expected.in_reasoning)
        space = yield from scanner.space()
        if opening := (yield from scanner.accept(self._markers.sign(OPEN))):
            self._tag(space + opening)
        elif self.is_reasoning:
            self._reasoning(space)
        else:
            self._gap.append(space)
            return
        self.is_reasoning = True
        ends = [self._markers.sign(CLOSE)]
        if self._format and style.ends_at_calls and not self._expected.has_grammar:
            ends.append(self._markers.sign(self._format.first_tag))
        if (yield from scanner.until(ends, self._reasoning)):
            self._tag((yield from scanner.accept(ends[0])))
            self._end_reasoning()

    def _text(self, text: str) -> None:
        kept = text.rstrip()
        if kept:
            self._content("".join(self._gap) + kept)
            self._gap.clear()
            self._follows_text = True
        self._gap.append(text[len(kept) :])

    def _called(self, call: ParsedCall, lead: str) -> None:
        if self._follows_text:
            self._content("".join(self._gap).removesuffix(lead))
        self._gap.clear()
        self._follows_text = False
        self._has_called = True
        self._parts.append(call)

    def _text_and_calls(self, calls: CallFormat) -> Waiting[None]:
        scanner = self._scanner
        first_tag = self._markers.sign(calls.first_tag)
        self._text((yield from scanner.space()))
        if self._expected.is_formatted:
            if not (yield from scanner.sees(first_tag)):
                yield from scanner.until([], self._text)
        elif calls.open_is_optional and (yield from scanner.sees("{")):
            yield from self._call(calls, "")
        while (yield from scanner.until([first_tag], self._text)):
            opening = yield from scanner.accept(first_tag)
            if calls.section_open:
                yield from self._section(calls, opening)
            else:
                yield from self._call(calls, opening)
        if self._follows_text or not self._has_called:
            self._content("".join(self._gap))

    def _section(self, calls: CallFormat, unread: str) -> Waiting[None]:
        """Read a section of calls. `unread` is its markup, which is text if no call follows."""
        scanner = self._scanner
        has_calls = False
        while True:
            unread += yield from scanner.space()
            opening = yield from scanner.accept(self._markers.sign(calls.open))
            if not opening:
                break
            has_calls |= yield from self._call(calls, unread + opening)
            unread = ""
        closing = yield from scanner.accept(self._markers.sign(calls.section_close))
        if not has_calls:
            self._text(unread + closing)

    def _body(self, close: str) -> Waiting[str]:
        """Take the text up to the closing tag. A tag within a JSON string does not count."""
        body = []
        quotes = 0
        while True:
            stretch: list[str] = []
            found = yield from self._scanner.until([close] if close else [], stretch.append)
            body.append("".join(stretch))
            quotes += _ESCAPE.sub("", body[-1]).count('"')
            if not found or quotes % 2 == 0:
                return "".join(body)
            body.append((yield from self._scanner.accept(close)))

    def _call(self, calls: CallFormat, opening: str) -> Waiting[bool]:
        close = self._markers.sign(calls.close)
        body = yield from self._body(close)
        closing = yield from self._scanner.accept(close)
        call = calls.read(body, self._markers) if closing == close else None
        if call is None or call.name not in self._expected.tools:
            self._text(opening + body + closing)
            return False
        self._called(call, calls.lead)
        return True
