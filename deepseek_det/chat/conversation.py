"""A chat's messages as they are sent, and as a template takes them."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, TypeAdapter, model_validator
from pydantic.json_schema import SkipJsonSchema

from ..config.validation import Document, check_text, text
from ..generation import limits
from ..generation.protocol import OWN_NAMES, Body, listing
from ..tokenizer.template import ChatTemplate, Turn
from .reasoning import Effort, Thinking
from .tools import NamedChoice, Tool, mode_or, tool_list

PART_SEPARATOR = " "  # SGLang's


class _TextPart(Document):
    type: Literal["text"]
    text: Annotated[str, text()]


_PARTS = TypeAdapter(Annotated[list[_TextPart], Field(fail_fast=True)])


def _texts(content: object) -> list[str]:
    if not isinstance(content, list):
        return [check_text(content)]
    return [part.text for part in _PARTS.validate_python(content)]


def _with_parsed_arguments(call: Any, path: str) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(source := function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(source or "{}")
    except (ValueError, RecursionError):
        raise OWN_NAMES.refuse(f"{path}.function.arguments", "must be JSON", source) from None
    return call | {"function": function | {"arguments": arguments}}


class Message(Document):
    meaningful_nulls = ("content",)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[str] | None, PlainValidator(_texts, json_schema_input_type=str | list[_TextPart])
    ] = None
    tool_calls: list[Any] = Field(default_factory=list)
    given: SkipJsonSchema[Any] = None  # every key that is set, for the template

    @model_validator(mode="before")
    @classmethod
    def _keep_other_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        given = {key: value for key, value in values.items() if value is not None}
        if given.get("tool_calls") == []:  # templates only ask whether the key is there
            del given["tool_calls"]
        if given.get("role") != "assistant":
            absent: dict[str, Any] = {"content": None}  # which is refused
        else:
            absent = {} if given.get("tool_calls") else {"content": ""}
        return absent | given | {"given": given}

    @property
    def joined(self) -> str:
        return PART_SEPARATOR.join(self.content or ())

    def for_template(self, template: ChatTemplate, path: str) -> Turn:
        role = "system" if self.role == "developer" else self.role  # templates drop unknown roles
        turn = self.given | {"role": role, "content": self.joined}
        if self.content is None:
            turn["content"] = None if template.takes_null_content else ""
        elif len(self.content) > 1 and role in template.roles_with_parts:
            turn["content"] = [{"type": "text", "text": part} for part in self.content]
        if self.tool_calls and template.parses_arguments:
            turn["tool_calls"] = [
                _with_parsed_arguments(call, f"{path}.tool_calls[{index}]")
                for index, call in enumerate(self.tool_calls)
            ]
        return turn


class Conversation(Body):
    """The fields of a chat that make its prompt."""

    messages: Annotated[
        list[Message], Field(fail_fast=True), listing("messages", 1, limits.MESSAGES)
    ]
    chat_template_kwargs: dict[Any, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # unset, it is true unless a message is continued
    tools: Annotated[list[Tool], Field(fail_fast=True), tool_list()] = Field(default_factory=list)
    tool_choice: Annotated[Any, mode_or(NamedChoice)] = "auto"
    reasoning_effort: Effort | None = None
    thinking: Thinking | None = None

    @model_validator(mode="before")
    @classmethod
    def _empty_is_unset(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        keys = ("tools", "reasoning_effort", "thinking")
        return {**values, **{key: None for key in keys if values.get(key) in ("", [], {})}}

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def call_ids(self) -> set[str]:
        calls = (call for message in self.messages for call in message.tool_calls)
        ids = (call.get("id") for call in calls if isinstance(call, dict))
        return {name for name in ids if isinstance(name, str)}
