"""An answer's text as release 0.1.0 made it, which version 1 transcripts hold.

It decoded the answer without its prompt, so SentencePiece dropped the first word's space. It also
read broken bytes differently, and sought stop strings only in the text that is shown.
"""

from ...generation.request_output import RequestOutput
from ...tokenizer.tokenizer import Tokenizer
from .header import Json

BROKEN = "\ufffd"
MOST_OPEN = 16  # tokens
CHARACTER_BYTES = 4


class _Text:
    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._context: list[int] = []  # the last settled tokens
        self._open: list[int] = []
        self._skipped = 0  # the characters of those two lists that are settled
        self.settled = ""
        self.tail = ""

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip)

    def push(self, token: int) -> None:
        tail = self.decode([*self._context, *self._open, token])[self._skipped :]
        if tail == self.tail and not self.decode([token, token]):
            return
        self._open.append(token)
        self.tail = tail
        if not tail.endswith(BROKEN):
            self.settled += tail
            self.tail = ""
            self._context = self._open
            self._open = []
            self._skipped = len(self.decode(self._context))
        elif len(self._open) > MOST_OPEN:
            self.settled += tail[:-1]
            self.tail = BROKEN
            self._context = []
            self._open = self._open[-CHARACTER_BYTES:]
            self._skipped = len(self.decode(self._open)) - 1


def as_first_released(unstopped: RequestOutput, truth: Json, tokenizer: Tokenizer) -> Json:
    """`truth` is the answer of `unstopped`, an output that no stop string has cut."""
    options = unstopped.request.output
    hides_last = truth["finish_reason"].get("type") == "stop" and not options.keep_stop
    shown = truth["output_ids"][: len(truth["output_ids"]) - hides_last]
    text = _Text(tokenizer, options.skip_special_tokens)
    if not options.stop_strings and BROKEN * 2 not in text.decode(shown):
        return truth | {"text": text.decode(shown)}
    for count, token in enumerate(shown, 1):
        text.push(token)
        seen = text.settled + text.tail.rstrip(BROKEN)
        found = [
            (seen.find(stop), len(stop), stop) for stop in options.stop_strings if stop in seen
        ]
        if found:
            start, length, stop = min(found)
            return {
                "text": seen[: start + length * options.keep_stop],
                "output_ids": shown[:count],
                "logprobs": truth["logprobs"][:count],
                "finish_reason": {"type": "stop", "matched": stop},
            }
    return truth | {"text": text.settled + text.tail}
