"""An answer's text as its tokens arrive, with stop strings."""

from bisect import bisect_left
from collections.abc import Sequence

from .tokenizer import Tokenizer

INCOMPLETE = "\ufffd"  # what the bytes of an unfinished character decode to
MOST_OPEN = 16  # tokens; without a bound, a long run of broken bytes would take quadratic time
CHARACTER_BYTES = 4


class Detokenizer:
    """Tokens are taken one at a time, so the result does not depend on how updates were grouped."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], skip_special_tokens: bool, keep_stop: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._keep_stop = keep_stop
        self._stops = sorted(stops)
        self._longest_stop = max(map(len, stops), default=0)
        self._settled = ""
        # The last settled tokens: a decoder may treat its first token differently.
        self._context: list[int] = []
        self._open: list[int] = []
        self._skipped = 0  # the characters of those two lists that are already settled
        self._tail = ""  # and the rest of them
        self.matched: str | None = None

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip)

    def push(self, token: int) -> None:
        """Sets `matched` if the token completes a stop string; no token may follow that."""
        searched = len(self._settled)
        self._extend(token)
        if self._stops:
            start = max(searched - self._longest_stop + 1, 0)
            recent = self._settled[start:] + self._tail.rstrip(INCOMPLETE)
            if found := [
                (index, len(stop), stop)
                for stop in self._stops
                if (index := recent.find(stop)) >= 0
            ]:
                index, length, self.matched = min(found)
                self._settled = self._settled[:start] + recent[: index + length * self._keep_stop]
                self._tail = ""

    def place(self, token: int) -> int:
        """Push the token, and return the index of the character in which it starts."""
        continues = self._tail.endswith(INCOMPLETE) and self._decode([token]).startswith(INCOMPLETE)
        index = len(self._settled) + len(self._tail) - continues
        self.push(token)
        return index

    def _extend(self, token: int) -> None:
        tail = self._decode([*self._context, *self._open, token])[self._skipped :]
        # skipped; a lone space would vanish only once.
        if tail == self._tail and not self._decode([token, token]):
            return
        self._open.append(token)
        self._tail = tail
        if not tail.endswith(INCOMPLETE):
            self._settled = self._settled + tail
            self._tail = ""
            self._context = self._open
            self._open = []
            self._skipped = len(self._decode(self._context))
        elif len(self._open) > MOST_OPEN:  # only the last character can still change
            self._settled = self._settled + tail[:-1]
            self._tail = INCOMPLETE
            self._context = []
            self._open = self._open[-CHARACTER_BYTES:]
            self._skipped = len(self._decode(self._open)) - 1

    def text(self, final: bool) -> str:
        """Until the end, this leaves out what could still change:
        half a character, or the start of a stop string.
        """
        if final or self.matched is not None:
            return self._settled + self._tail
        for held in range(min(self._longest_stop - 1, len(self._settled)), 0, -1):
            end = self._settled[-held:]
            index = bisect_left(self._stops, end)
            if index < len(self._stops) and self._stops[index].startswith(end):
                return self._settled[:-held]
        return self._settled


def whole_text(tokenizer: Tokenizer, tokens: list[int], skip_special_tokens: bool) -> str:
    """What a `Detokenizer` would end with, mostly from one call.

    A byte-fallback decoder spoils a whole run of bytes for one bad byte,
    even those that a stream has already sent. That leaves two marks in a row.
    """
    text = tokenizer.decode(tokens, skip_special_tokens)
    if INCOMPLETE * 2 not in text:
        return text
    detokenizer = Detokenizer(tokenizer, (), skip_special_tokens, False)
    for token in tokens:
        detokenizer.push(token)
    return detokenizer.text(final=True)
