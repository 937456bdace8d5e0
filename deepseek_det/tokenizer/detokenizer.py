"""Builds an answer's text as its tokens arrive, and finds its stop strings.

A text is its tokens' bytes read as UTF-8. docs/reference/api.md states the laws that follow.
"""

import codecs
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from .tokenizer import Tokenizer


class _Match(NamedTuple):
    """A stop string's place in the text that is shown."""

    start: int
    end: int
    stop: str


class _StopFinder:
    """Looks for stop strings in a growing text, of which some characters may not be shown."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._open = ""  # the longest end of the text that may grow into a stop string
        # Where each of those characters is in the shown text, and where the next will be.
        self._places = [0]

    @property
    def safe(self) -> int:
        """The first character of the shown text at which a later match could start."""
        return self._places[0]

    def feed(self, piece: str, is_shown: bool, may_stop: bool) -> _Match | None:
        """Return the earliest stop string that ends within the piece."""
        text = self._open + piece
        end = self._places[-1]
        new_places = range(end + 1, end + 1 + len(piece)) if is_shown else [end] * len(piece)
        places = [*self._places, *new_places]
        starts = (
            (text.find(stop, max(len(self._open) - len(stop) + 1, 0)), len(stop), stop)
            for stop in self._stops
            if may_stop and stop in text
        )
        if found := [item for item in starts if item[0] >= 0]:
            index, length, stop = min(found)
            return _Match(places[index], places[index + length], stop)
        start = 0
        while start < len(text) and not self._starts_a_stop(text[start:]):
            start += 1
        self._open = text[start:]
        self._places = places[start:]
        return None

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class Detokenizer:
    """Takes tokens one at a time, so that the text does not depend on how they were grouped."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        skip_special_tokens: bool,
        prompt: Sequence[int] = (),
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        self._tokenizer = tokenizer
        self._hidden_ids = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._is_first = not any(
            token not in self._hidden_ids and tokenizer.token_bytes(token) for token in prompt
        )
        self._keep_stop = keep_stop
        self._held_off = min_tokens  # the tokens still to come in which no stop string may end
        # One reads the text as it is shown, and one with its special tokens spelled out.
        self._finders = [_StopFinder(stops), _StopFinder(stops)] if stops else []
        self._text = ""
        self._safe = 0  # characters that no stop string can cut any more
        self._unfinished = b""  # the first bytes of a character
        self.matched: str | None = None

    def _next_bytes(self, token: int) -> bytes:
        if token in self._hidden_ids:
            return b""
        return self._tokenizer.token_bytes(token, self._is_first)

    def push(self, token: int) -> None:
        """Add a token, and set `matched` if it completes a stop string. That ends the text."""
        self._held_off -= 1
        may_stop = self._held_off < 0
        if token in self._hidden_ids:
            if self._finders:
                spelled = self._tokenizer.token_text(token)
                self._stop_at([self._finders[1].feed(spelled, False, may_stop)])
            return
        data = self._unfinished + self._tokenizer.token_bytes(token, self._is_first)
        if self._is_first and self._tokenizer.token_bytes(token):
            self._is_first = False
        piece, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        self._text += piece
        if self._finders:
            self._stop_at([finder.feed(piece, True, may_stop) for finder in self._finders])

    def _stop_at(self, matches: list[_Match | None]) -> None:
        if match := min(filter(None, matches), default=None):
            self.matched = match.stop
            self._text = self._text[: match.end if self._keep_stop else match.start]
            self._unfinished = b""
        self._safe = min(finder.safe for finder in self._finders)

    def place(self, token: int) -> int:
        """Push the token, and return the index of the character in which it starts."""
        index = len(self._text)
        if self._unfinished and (first_byte := self._next_bytes(token)[:1]):
            index += len((self._unfinished + first_byte).decode(errors="replace")) - 1
        self.push(token)
        return index

    def text(self, final: bool) -> str:
        """Return the text. Unless `final`, half a character or the start of a stop string waits."""
        if final or self.matched is not None:
            return self._text + self._unfinished.decode(errors="replace")
        return self._text[: self._safe] if self._finders else self._text


def whole_text(
    tokenizer: Tokenizer, tokens: list[int], skip_special_tokens: bool, prompt: Sequence[int] = ()
) -> str:
    detokenizer = Detokenizer(tokenizer, skip_special_tokens, prompt)
    for token in tokens:
        detokenizer.push(token)
    return detokenizer.text(final=True)
