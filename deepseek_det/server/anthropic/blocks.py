"""The messages of Anthropic's API, whose content is a list of blocks."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ...chat.conversation import Message, ToolCall
from ...config.validation import Invalid, check_text, one_of_types
from ...generation.protocol import Body, Text
from ..openai.chat_fields import refuse_media

# Claude Code opens its system prompt with a line for Anthropic's accounts, which no model is to
# see. It changes between conversations, and so would cost them their shared prefix.
BILLING_LINE = "x-anthropic-billing-header:"


class _Block(Body):
    labels = ["type", "cache_control", "citations", "signature", "caller", "parsed_output"]


class TextBlock(_Block):
    text: Text


class ToolReference(_Block):
    """A tool's result may name a deferred tool, which is offered from then on."""

    type: Literal["tool_reference"]
    tool_name: Text

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


def _as_blocks(value: object) -> object:
    return [{"type": "text", "text": check_text(value)}] if isinstance(value, str) else value


def _blocks(**kinds: type[Body]) -> Any:
    """Return the type of a text, or of a list of blocks of these kinds."""
    block: Any = Annotated[one_of_types(**kinds), BeforeValidator(refuse_media)]
    either = BeforeValidator(_as_blocks, json_schema_input_type=Text | list[block])
    return Annotated[list[block], Field(fail_fast=True), either]


TextBlocks: Any = _blocks(text=TextBlock)
_ResultBlocks: Any = _blocks(text=TextBlock, tool_reference=ToolReference)


class ThinkingBlock(_Block):
    type: Literal["thinking"]
    thinking: Text


class ToolUse(_Block):
    type: Literal["tool_use"]
    id: Text
    name: Text
    input: dict[str, Any]


class ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: _ResultBlocks = Field(default_factory=list)
    is_error: bool = False

    def message(self) -> Message:
        first, *others = [block.text for block in self.content] or [""]
        texts = ["Error: " * self.is_error + first, *others]
        return Message(role="tool", texts=texts, call_id=self.tool_use_id)


_AnyBlocks: Any = _blocks(
    text=TextBlock, thinking=ThinkingBlock, tool_use=ToolUse, tool_result=ToolResult
)
_BLOCKS_OF_ROLE: dict[str, tuple[type[_Block], ...]] = {
    "system": (TextBlock,),
    "user": (TextBlock, ToolResult),
    "assistant": (TextBlock, ThinkingBlock, ToolUse),
}


class BlockMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: _AnyBlocks

    def model_post_init(self, context: Any) -> None:
        for index, block in enumerate(self.content):
            if not isinstance(block, _BLOCKS_OF_ROLE[self.role]):
                raise Invalid(f"cannot be in a message of the {self.role}", "content", index)

    def _of_kind(self, kind: type[_Block]) -> list[Any]:
        return [block for block in self.content if isinstance(block, kind)]

    def _answer(self) -> Message:
        texts = [block.text for block in self._of_kind(TextBlock)]
        thoughts = [block.thinking for block in self._of_kind(ThinkingBlock)]
        calls = [
            ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            for block in self._of_kind(ToolUse)
        ]
        return Message(
            role="assistant",
            texts=["".join(texts)] if texts else None,
            reasoning="".join(thoughts) if thoughts else None,
            calls=calls,
        )

    def messages(self) -> Iterator[Message]:
        if self.role == "assistant":
            yield self._answer()
            return
        for kind, blocks in groupby(self.content, type):
            if kind is ToolResult:
                yield from (block.message() for block in blocks)
            else:
                yield Message(role=self.role, texts=[block.text for block in blocks])

    def referred_tools(self) -> set[str]:
        blocks = (block for result in self._of_kind(ToolResult) for block in result.content)
        return {block.tool_name for block in blocks if isinstance(block, ToolReference)}


def as_reminder(message: Message) -> Message:
    """Make a system message the user's, as DeepSeek's API does for a model that has only one."""
    text = "\n\n".join(message.texts or ())
    return Message(role="user", texts=[f"<system-reminder>\n{text}\n</system-reminder>"])


def system_messages(blocks: list[TextBlock]) -> list[Message]:
    texts = [
        block.text
        for block in blocks
        if block.text and not (block.text.startswith(BILLING_LINE) and "\n" not in block.text)
    ]
    return [Message(role="system", texts=texts)] if texts else []
