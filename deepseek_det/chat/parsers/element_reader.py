"""Reads the calls of an `ElementFormat`, and writes their arguments as a JSON object."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from ...config.validation import Invalid
from .arguments import Parameters, Values
from .call_formats import CallFormat, is_json
from .elements import ElementFormat, as_json
from .reader import HeldCall
from .scanner import Waiting
from .tagged import TaggedReader


class ElementReader(TaggedReader):
    """Its methods add all text that they consume to `_taken`.

    That text is returned as content if it turns out to be no valid call.
    """

    _format: ElementFormat
    _taken: list[str]

    def _accept(self, word: str) -> Waiting[bool]:
        self._taken.append((yield from self._scanner.accept(self._markers.sign(word))))
        return bool(self._taken[-1])

    def _taking(self, sink: Callable[[str], None]) -> Callable[[str], None]:
        def take(piece: str) -> None:
            self._taken.append(piece)
            sink(self._markers.spelled(piece))

        return take

    def _until(self, words: Sequence[str], sink: Callable[[str], None]) -> Waiting[None]:
        signs = [self._markers.sign(word) for word in words if word]
        yield from self._scanner.until(signs, self._taking(sink))

    def _before(self, *words: str) -> Waiting[str]:
        pieces: list[str] = []
        yield from self._until(words, pieces.append)
        return "".join(pieces)

    def _string(self, call: HeldCall) -> Waiting[bool]:
        close = self._format.value_close
        call.add('"')
        yield from self._until([close], lambda piece: call.add(as_json(piece)[1:-1]))
        is_closed = yield from self._accept(close)
        call.add('"' * is_closed)
        return is_closed

    def _json(self, call: HeldCall) -> Waiting[bool]:
        close = self._format.value_close
        self._taken.append((yield from self._scanner.space()))
        value = yield from self._body(self._markers.sign(close), self._taking(call.add))
        return (yield from self._accept(close)) and is_json(self._markers.spelled(value))

    def _untyped(self, call: HeldCall, values: Values) -> Waiting[bool]:
        if values.is_text:
            return (yield from self._string(call))
        text = yield from self._before(self._format.value_close)
        call.add(values.read(text))
        return (yield from self._accept(self._format.value_close))

    def _members(self, call: HeldCall) -> Waiting[bool]:
        """Read the elements up to the call's closing tag, and return whether all are valid."""
        calls = self._format
        parameters = Parameters({})
        if not calls.json_open:
            with suppress(Invalid):  # a schema that is not enforced need not be valid
                parameters = Parameters(self._expected.tools.get(call.name, {}))
        call.add("{")
        comma = ""
        while True:
            self._taken.append((yield from self._scanner.space()))
            if (yield from self._accept(calls.close)):
                call.add("}")
                return True
            if not (yield from self._accept(calls.key_open)):
                return False
            key = yield from self._before(calls.string_open, calls.json_open, calls.mark)
            call.add(f"{comma}{as_json(key)}: ")
            comma = ", "
            if not (yield from self._accept(calls.string_open)):
                is_valid = (yield from self._accept(calls.json_open)) and (
                    yield from self._json(call)
                )
            elif calls.json_open:
                is_valid = yield from self._string(call)
            else:
                is_valid = yield from self._untyped(call, parameters.values_of(key))
            if not is_valid:
                return False

    def _call(self, calls: CallFormat, opening: str) -> Waiting[bool]:
        name_end = self._format.name_end
        self._taken = [opening]
        name = yield from self._before(name_end or self._format.key_open, calls.close)
        call = self._hold(name.strip())
        is_valid = not name_end or (yield from self._accept(name_end))
        is_valid = is_valid and (yield from self._members(call))
        if is_valid and call.finish():
            return True
        if call.is_sent:
            self._taken = []
        if not is_valid:  # the rest of it is text too
            yield from self._before(calls.close)
            yield from self._accept(calls.close)
        self._text("".join(self._taken))
        return call.is_sent
