"""Keeps a control token that a chat spells out, such as `<|im_end|>`, from acting as one.

Each such spelling gets a mark after its first character, so the template does not take it for a
tag either. In the prompt, the marks give the places that the tokenizer is to encode as plain text.
"""

import re
import secrets
from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from typing import Any

from .conversation import Message, ToolCall
from .parsers.answer_format import FORMATS
from .reasoning import CLOSE, OPEN

_CALL_TAGS = {tag for calls in FORMATS.values() for tag in calls.tags}
_ANSWER_TAGS = {OPEN, CLOSE, *_CALL_TAGS}
_RESULT_TAGS = ("<tool_response>", "</tool_response>")  # Qwen's templates take a user's as results
_UNFINISHED_TAG = re.compile(r"<(?=[^<>]*\Z)")


def _meant_tags(message: Message, is_continued: bool) -> Collection[str]:
    """Return the tags that a message's text may hold as tokens."""
    if message.role == "assistant" and message.reasoning and not is_continued:
        return _CALL_TAGS
    if message.role in ("system", "developer", "assistant"):  # which teach and use the format
        return _ANSWER_TAGS
    is_result = message.role == "user" and message.text.startswith(_RESULT_TAGS[0])
    return _RESULT_TAGS if is_result else ()


class Quoter:
    """Marks the texts of one chat, and then takes the marks out of its prompt."""

    def __init__(self, control_tokens: re.Pattern[str]) -> None:
        self._control_tokens = control_tokens
        # No filter of a template escapes it, and its fixed start keeps any sorted order fixed.
        self._mark = f"quoted{secrets.token_hex(8)}"

    def _text(self, text: str, meant: Collection[str] = ()) -> str:
        def marked(token: re.Match[str]) -> str:
            return token[0] if token[0] in meant else token[0][0] + self._mark + token[0][1:]

        return self._control_tokens.sub(marked, text)

    def value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return self._text(value) if isinstance(value, str) else value

    def message(self, message: Message, is_continued: bool) -> Message:
        meant = _meant_tags(message, is_continued)
        texts = message.texts and [self._text(text, meant) for text in message.texts]
        if texts:  # a template may join the parts with nothing between them
            texts[:-1] = [_UNFINISHED_TAG.sub(f"<{self._mark}", text) for text in texts[:-1]]
        return replace(
            message,
            texts=texts,
            reasoning=self.value(message.reasoning),
            calls=[ToolCall(*map(self.value, call)) for call in message.calls],
            call_id=self.value(message.call_id),
            other_keys=self.value(dict(message.other_keys)),
        )

    def unmarked(self, prompt: str) -> tuple[str, list[int]]:
        """Return the prompt's text, and the character at which each quoted token starts."""
        pieces = prompt.split(self._mark)
        return "".join(pieces), [end - 1 for end in accumulate(map(len, pieces[:-1]))]
