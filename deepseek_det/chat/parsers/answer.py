"""Parses one chat answer as it grows, and gives its tool calls their ids."""

import hashlib
import json
from collections.abc import Collection

from ...generation.request_output import Update
from ...tokenizer.tokenizer import Tokenizer
from ..conversation import ToolCall
from .answer_format import AnswerFormat
from .call_formats import ParsedCall
from .markers import MarkedText
from .reader import CallEnd, Expected, TextPart

# A call's arguments may go on in the text parts that follow it.
AnswerPart = TextPart | ToolCall | CallEnd


def short_id(*values: object) -> str:
    """Make an id. A random one would enter the next turn's prompt, and change its answer."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


class AnswerParser:
    def __init__(
        self,
        tokenizer: Tokenizer,
        answer_format: AnswerFormat,
        expected: Expected,
        prompt_digest: str,
        earlier_ids: Collection[str],
    ) -> None:
        self._reader = answer_format.reader(expected)
        self._marked = MarkedText(tokenizer, answer_format.markers)
        self.prompt_digest = prompt_digest
        self._earlier_ids = earlier_ids
        self._own_ids: set[str] = set()
        self.reasoning_tokens = 0  # through the tag that ends the reasoning

    @property
    def call_count(self) -> int:
        return len(self._own_ids)

    def read(self, update: Update) -> list[AnswerPart]:
        """Return the parts that the answer's next update settles."""
        if self._reader is None:  # all of the text is content
            text = update.text
            return [TextPart("content", text)] if text else []
        output = update.output
        reader = self._reader
        earlier_end = reader.reasoning_end
        parts = reader.read(self._marked.read(output), output.finish_reason is not None)
        if reader.is_reasoning:
            self.reasoning_tokens = len(output.token_ids)
        elif reader.reasoning_end != earlier_end:
            self.reasoning_tokens = self._marked.tokens_before(output, reader.reasoning_end)
        return [self._with_id(part) if isinstance(part, ParsedCall) else part for part in parts]

    def _with_id(self, call: ParsedCall) -> ToolCall:
        if call.number is None:
            name = (
                f"call_{short_id(self.prompt_digest, self.call_count, call.name, call.arguments)}"
            )
        else:
            # Kimi writes its own ids, and its template prints them. Clients need each to be new.
            number = call.number
            name = f"functions.{call.name}:{number}"
            while name in self._own_ids or name in self._earlier_ids:
                number = max(number + 1, len(self._earlier_ids) + self.call_count)
                name = f"functions.{call.name}:{number}"
        self._own_ids.add(name)
        return ToolCall(name, call.name, call.arguments)
