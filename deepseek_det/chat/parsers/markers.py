"""Finds tags such as `<tool_call>` in an answer.

Where the tokenizer has an added token for a tag, only that token is the tag: an answer that spells
it in ordinary tokens is quoting it. A parser reads the marked text, in which each such token is
replaced by its sign, a lone surrogate that no text holds.
"""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ...generation.request_output import RequestOutput
from ...tokenizer.detokenizer import Detokenizer
from ...tokenizer.tokenizer import Tokenizer

TAG = re.compile(r"<[^<>\s]+>")
FIRST_SURROGATE = 0xD800
MOST_UNPLACED = 256  # tokens; placing them in runs is cheaper than one by one


class Markers:
    def __init__(self, tokenizer: Tokenizer | None, tags: Iterable[str]) -> None:
        self.ids: dict[str, int] = {}
        for tag in sorted(set(tags)):
            token, *rest = tokenizer.split_added(tag) if tokenizer else [tag]
            if isinstance(token, int) and not rest:
                self.ids[tag] = token
        self._signs = {tag: chr(FIRST_SURROGATE + index) for index, tag in enumerate(self.ids)}
        self._spellings = str.maketrans({sign: tag for tag, sign in self._signs.items()})
        self.signs_by_id = {token: self._signs[tag] for tag, token in self.ids.items()}

    def sign(self, tag: str) -> str:
        """Return a tag as it stands in the marked text. Of a DSML tag, only a part is a token."""
        for token, sign in self._signs.items():
            tag = tag.replace(token, sign)
        return tag

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings)


class _Place(NamedTuple):
    """A marker token in the text that is shown. A skipped special token has no width."""

    start: int
    end: int
    sign: str


class MarkedText:
    """Puts the signs into an output's own text, so that stop strings act as on every route."""

    def __init__(self, tokenizer: Tokenizer, markers: Markers) -> None:
        self._tokenizer = tokenizer
        self._signs = markers.signs_by_id
        self._detokenizer: Detokenizer | None = None
        self._waiting: deque[_Place] = deque()
        self._seen = 0  # tokens
        self._shown = 0  # characters of the output's text that have been read
        self._starts: list[int] = []  # of each token, in the marked text
        self._shift = 0  # how much longer the marked text is

    def _place_tokens(self, output: RequestOutput) -> None:
        skips = output.generation.sampling.skip_special_tokens
        if self._detokenizer is None:
            self._detokenizer = Detokenizer(self._tokenizer, skips, output.request.prompt)
        for token in output.token_ids[len(self._starts) :]:
            start = self._detokenizer.place(token)
            sign = self._signs.get(token)
            is_skipped = skips and token in self._tokenizer.special_ids
            if sign and is_skipped:  # half a character before it stays before it
                start = len(self._detokenizer.text(final=True))
            self._starts.append(start + self._shift)
            if sign:
                width = 0 if is_skipped else len(self._tokenizer.token_text(token))
                self._waiting.append(_Place(start, start + width, sign))
                self._shift += 1 - width

    def read(self, output: RequestOutput) -> str:
        """Return the marked text that is new since the last call."""
        tokens = output.token_ids
        has_marker = not self._signs.keys().isdisjoint(tokens[self._seen :])
        self._seen = len(tokens)
        if has_marker or self._seen - len(self._starts) > MOST_UNPLACED:
            self._place_tokens(output)
        text = output.text
        pieces = []
        while self._waiting and self._waiting[0].end <= len(text):
            place = self._waiting.popleft()
            pieces += [text[self._shown : place.start], place.sign]
            self._shown = place.end
        end = len(text)
        if self._waiting and not output.finish_reason:  # a stop string may yet cut that marker
            end = min(end, self._waiting[0].start)
        pieces.append(text[self._shown : end])
        self._shown = end
        return "".join(pieces)

    def tokens_before(self, output: RequestOutput, position: int) -> int:
        """Count the tokens that start before a character of the marked text."""
        self._place_tokens(output)
        return bisect_left(self._starts, position)
