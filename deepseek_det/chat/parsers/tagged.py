"""Reads answers that put their reasoning in `<think>` tags, and their calls in a `CallFormat`."""

import re
from collections.abc import Callable

from ..reasoning import CLOSE, OPEN, ThinkStyle
from .call_formats import CallFormat, ObjectEnd, ParsedCall
from .markers import Markers
from .reader import LONG_CALL, Expected, HeldCall, Part, Reader
from .scanner import Waiting

_ESCAPE = re.compile(r"\\.", re.DOTALL)


class _JsonBody:
    """Passes a call's arguments on as they arrive, once the text before them has named the tool."""

    def __init__(self, calls: CallFormat, markers: Markers, hold: Callable[..., HeldCall]) -> None:
        self._head = calls.head(markers)
        self._markers = markers
        self._hold = hold
        self._start = ""
        self.call: HeldCall | None = None
        self.end = ObjectEnd()
        self.tail: list[str] = []  # what follows the arguments

    def add(self, piece: str) -> None:
        if self.call is None:
            if len(self._start) >= LONG_CALL:
                return
            self._start += piece
            if not (head := self._head.match(self._start, 0, LONG_CALL)):
                return
            number = head.groupdict().get("number")
            self.call = self._hold(head["name"], number and int(number))
            piece = self._start[head.end() :]
        inside = self.end.inside(piece)
        self.call.add(self._markers.spelled(inside))
        self.tail.append(piece[len(inside) :])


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
        close = self._markers.sign(CLOSE)
        calls = self._format if style.ends_at_calls else None
        ends = [close, self._markers.sign(calls.first_tag)] if calls else [close]
        while found := (yield from scanner.until(ends, self._reasoning)):
            if found == close or (calls and (yield from self._sees_call(calls))):
                self._tag((yield from scanner.accept(close)))
                self._end_reasoning()
                return
            self._reasoning((yield from scanner.accept(found)))

    def _sees_call(self, calls: CallFormat) -> Waiting[bool]:
        """Return whether a call of an offered tool starts here. A tag alone may be a quotation."""
        opening = self._markers.sign(calls.before_name)
        if not (yield from self._scanner.sees(opening)):
            return False
        for name in self._expected.tools:
            if (yield from self._scanner.sees(opening + name)):
                return True
        return False

    def _text(self, text: str) -> None:
        kept = text.rstrip()
        if kept:
            self._content("".join(self._gap) + kept)
            self._gap.clear()
            self._follows_text = True
        self._gap.append(text[len(kept) :])

    def _send(self, part: Part) -> None:
        if isinstance(part, ParsedCall) and self._format:
            if self._follows_text:
                self._content("".join(self._gap).removesuffix(self._format.lead))
            self._gap.clear()
            self._follows_text = False
            self._has_called = True
        super()._send(part)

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

    def _body(self, close: str, sink: Callable[[str], None]) -> Waiting[str]:
        """Take the text up to the closing tag. A tag within a JSON string does not count."""
        body: list[str] = []
        quotes = 0

        def take(piece: str) -> None:
            body.append(piece)
            sink(piece)

        while True:
            counted = len(body)
            found = yield from self._scanner.until([close] if close else [], take)
            quotes += _ESCAPE.sub("", "".join(body[counted:])).count('"')
            if not found or quotes % 2 == 0:
                return "".join(body)
            take((yield from self._scanner.accept(close)))

    def _call(self, calls: CallFormat, opening: str) -> Waiting[bool]:
        close = self._markers.sign(calls.close)
        arriving = _JsonBody(calls, self._markers, self._hold)
        body = yield from self._body(close, arriving.add)
        closing = yield from self._scanner.accept(close)
        if arriving.call and arriving.call.is_sent:
            if arriving.end.is_reached:
                arriving.call.finish()
            if not calls.is_tail(tail := "".join(arriving.tail)):
                self._text(tail)
            return True
        parsed = calls.read(body, self._markers) if closing == close else None
        if parsed:
            call = self._hold(parsed.name, parsed.number)
            call.add(parsed.arguments)
            if call.finish():
                return True
        self._text(opening + body + closing)
        return False
