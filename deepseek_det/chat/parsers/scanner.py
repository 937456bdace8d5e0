"""Lets a parser be written from top to bottom, though its text arrives in pieces.

A parser is a generator that yields while it cannot tell what comes next. So what it finds does
not depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._dropped = 0
        self._has_ended = False

    @property
    def position(self) -> int:
        """The number of characters that have been taken."""
        return self._dropped + self._at

    def feed(self, piece: str, final: bool) -> None:
        self._dropped += self._at
        self._text = self._text[self._at :] + piece
        self._at = 0
        self._has_ended = final

    def _take(self, end: int) -> str:
        taken = self._text[self._at : end]
        self._at = end
        return taken

    def sees(self, word: str) -> Waiting[bool]:
        """Return whether the word comes next."""
        while True:
            ahead = self._text[self._at : self._at + len(word)]
            if ahead == word or self._has_ended or not word.startswith(ahead):
                return ahead == word
            yield

    def accept(self, word: str) -> Waiting[str]:
        """Take and return the word if it comes next. Otherwise return an empty string."""
        is_next = yield from self.sees(word)
        return self._take(self._at + len(word)) if is_next else ""

    def space(self) -> Waiting[str]:
        pieces = []
        while True:
            match = _SPACE.match(self._text, self._at)
            pieces.append(self._take(match.end() if match else self._at))
            if self._at < len(self._text) or self._has_ended:
                return "".join(pieces)
            yield

    def until(self, words: Sequence[str], sink: Callable[[str], None]) -> Waiting[str]:
        """Give `sink` the text before the first of the words, and return that word untaken.

        If the answer ends first, the result is empty. No word may lie within another.
        """
        pattern = re.compile("|".join(map(re.escape, words))) if words else None
        initials = {word[0] for word in words}
        while True:
            if pattern and (match := pattern.search(self._text, self._at)):
                sink(self._take(match.start()))
                return match[0]
            if self._has_ended:
                sink(self._take(len(self._text)))
                return ""
            rest = self._text[self._at :]
            is_plain = initials.isdisjoint(rest)
            sink(self._take(len(self._text) if is_plain else self._first_undecided(words)))
            yield

    def _first_undecided(self, words: Sequence[str]) -> int:
        end = len(self._text)
        longest = max(map(len, words), default=0)
        for start in range(max(self._at, end - longest + 1), end):
            if any(word.startswith(self._text[start:]) for word in words):
                return start
        return end
