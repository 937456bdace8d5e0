"""One chat answer, parsed as it grows."""

import hashlib
import json
from collections.abc import Collection
from typing import NamedTuple

from ...generation.request_output import RequestOutput
from ...tokenizer.tokenizer import Tokenizer
from .call_formats import Call
from .markers import MarkedText
from .notation import Notation
from .reader import Expected, Text


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str


def digest(*values: object) -> str:
    """For ids. A random one would enter the next turn's prompt, and change its answer."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


class Answer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        notation: Notation,
        expected: Expected,
        prompt_digest: str,
        earlier_ids: Collection[str],
    ) -> None:
        self._reader = notation.reader(expected)
        self.is_plain = self._reader is None  # all of its text is content
        self._marked = MarkedText(tokenizer, notation.markers)
        self._prompt_digest = prompt_digest
        self._earlier_ids = earlier_ids
        self._own_ids: set[str] = set()
        self._characters = 0
        self.reasoning_tokens = 0  # through the tag that ends the reasoning

    @property
    def calls(self) -> int:
        return len(self._own_ids)

    def new_text(self, output: RequestOutput) -> str:
        """In place of `read`, if it `is_plain`."""
        new = output.text[self._characters :]
        self._characters += len(new)
        return new

    def read(self, output: RequestOutput) -> list[Text | ToolCall]:
        """What is new since the last call."""
        if self._reader is None:
            new = self.new_text(output)
            return [Text("content", new)] if new else []
        parts = self._reader.read(self._marked.read(output), output.finish_reason is not None)
        self.reasoning_tokens = self._marked.tokens_before(self._reader.reasoning_end)
        if self._reader.is_reasoning:
            self.reasoning_tokens = len(output.token_ids)
        return [self._with_id(part) if isinstance(part, Call) else part for part in parts]

    def _with_id(self, call: Call) -> ToolCall:
        if call.number is None:
            name = f"call_{digest(self._prompt_digest, self.calls, call.name, call.arguments)}"
        else:
            # Kimi's template prints the id where the model wrote it. Clients need it to be new.
            number = call.number
            name = f"functions.{call.name}:{number}"
            while name in self._own_ids or name in self._earlier_ids:
                number = max(number + 1, len(self._earlier_ids) + self.calls)
                name = f"functions.{call.name}:{number}"
        self._own_ids.add(name)
        return ToolCall(name, call.name, call.arguments)
