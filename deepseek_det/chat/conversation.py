"""The typed form of a chat, which every API builds from its own body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..generation.protocol import Json
from ..generation.schemas import Schema
from .reasoning import Effort
from .tools import Function

PART_SEPARATOR = " "  # SGLang's


class ToolCall(NamedTuple):
    id: str  # empty if a client gave none
    name: str
    arguments: Any  # JSON text; in a request's history it may also be the object itself

    def as_json(self) -> Json:
        named = {"id": self.id} if self.id else {}
        function = {"name": self.name, "arguments": self.arguments}
        return {**named, "type": "function", "function": function}


@dataclass(frozen=True, kw_only=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    texts: list[str] | None  # its parts; None if an assistant wrote no text
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool's result answers
    other_keys: Mapping[str, Any] = field(default_factory=dict)  # which a template may read

    @property
    def text(self) -> str:
        return PART_SEPARATOR.join(self.texts or ())

    def as_json(self) -> Json:
        """Return the message in OpenAI's form, which templates take. An unset key is left out."""
        content: object = self.text if self.texts is not None or not self.calls else None
        if self.texts and len(self.texts) > 1:
            content = [{"type": "text", "text": text} for text in self.texts]
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.as_json() for call in self.calls] or None,
            "tool_call_id": self.call_id,
        }
        given = {key: value for key, value in optional.items() if value is not None}
        return {"role": self.role, "content": content, **given, **self.other_keys}


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """All that makes a chat's prompt and its grammar, and says how its answer is parsed."""

    messages: Sequence[Message]
    tools: Sequence[Function] = ()
    tool_mode: Literal["none", "auto", "required"] = "auto"
    named_tool: str | None = None  # with "required", the one tool to call
    parallel_calls: bool = True
    answer_schema: Schema | None = None
    effort: Effort | None = None
    thinking: bool | None = None
    separate_reasoning: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # unset, it is true unless a message is continued
    # These are the API's names for the fields above, for its refusals.
    messages_field: str = "messages"
    schema_field: str = "response_format"
    effort_field: str = "reasoning_effort"

    @property
    def offered_tools(self) -> Sequence[Function]:
        return () if self.tool_mode == "none" else self.tools

    @property
    def call_ids(self) -> set[str]:
        return {call.id for message in self.messages for call in message.calls if call.id}

    @cached_property
    def chat_fields(self) -> Json:
        """The fields of /v1/chat/completions that make this conversation, for a transcript."""
        choice: object = None if self.tool_mode == "auto" else self.tool_mode
        if self.named_tool:
            choice = {"type": "function", "function": {"name": self.named_tool}}
        form = {"type": "json_schema", "json_schema": {"schema": self.answer_schema}}
        fields = {
            "messages": [message.as_json() for message in self.messages],
            "tools": [{"type": "function", "function": tool.given} for tool in self.tools] or None,
            "tool_choice": choice,
            "parallel_tool_calls": None if self.parallel_calls else False,
            "response_format": None if self.answer_schema is None else form,
            "reasoning_effort": self.effort,
            "thinking": self.thinking,
            "separate_reasoning": None if self.separate_reasoning else False,
            "chat_template_kwargs": self.template_variables or None,
            "continue_final_message": self.continue_final_message or None,
            "add_generation_prompt": self.add_generation_prompt,
        }
        return {name: value for name, value in fields.items() if value is not None}
