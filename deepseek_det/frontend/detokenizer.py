"""An answer's text as its tokens arrive, with stop strings."""

from collections.abc import Sequence

from .tokenizer import Tokenizer

INCOMPLETE = "\ufffd"  # what the bytes of an unfinished character decode to


class Detokenizer:
    """Tokens are taken one at a time, so the result does not depend on how updates were grouped."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], skip_special_tokens: bool, keep_stop: bool) -> None:
        self._tokenizer, self._stops, self._skip, self._keep_stop = tokenizer, stops, skip_special_tokens, keep_stop
        self._longest_stop = max(map(len, stops), default=0)
        self._settled = ""
        self._context: list[int] = []  # the last settled tokens: a decoder may treat its first token differently
        self._open: list[int] = []
        self._tail = ""  # the text of the open tokens
        self.matched: str | None = None

    def push(self, token: int) -> None:
        """Sets `matched` if the token completes a stop string; no token may follow that."""
        searched = len(self._settled)
        self._open.append(token)
        skipped = len(self._tokenizer.decode(self._context, self._skip))
        self._tail = self._tokenizer.decode(self._context + self._open, self._skip)[skipped:]
        if not self._tail.endswith(INCOMPLETE):
            if self._tail:
                self._context = self._open
            self._settled, self._open, self._tail = self._settled + self._tail, [], ""
        if self._stops:
            text, start = self._settled + self._tail.rstrip(INCOMPLETE), max(searched - self._longest_stop + 1, 0)
            found = [(index, len(stop), stop) for stop in self._stops if (index := text.find(stop, start)) >= 0]
            if found:
                index, length, self.matched = min(found)
                self._settled, self._tail = text[: index + length * self._keep_stop], ""

    def text(self, final: bool) -> str:
        """Until the end, this leaves out what could still change: half a character, or the start of a stop string."""
        if final or self.matched is not None:
            return self._settled + self._tail
        for held in range(min(self._longest_stop - 1, len(self._settled)), 0, -1):
            if any(stop.startswith(self._settled[-held:]) for stop in self._stops):
                return self._settled[:-held]
        return self._settled
