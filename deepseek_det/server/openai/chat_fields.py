"""The fields of an OpenAI chat that make its `Conversation`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator
from pydantic.json_schema import SkipJsonSchema

from ...chat.conversation import Conversation, Message, ToolCall
from ...chat.reasoning import Effort
from ...chat.tools import Function, ToolName
from ...config.validation import Document, Invalid, check_text
from ...generation import limits
from ...generation.protocol import Body, Text, listing

TOOL_MODES = ("none", "auto", "required")
TOOL_LIST = listing("tools", most=limits.TOOLS)


def texts_of(part: Any) -> PlainValidator:
    """Read a text, or a list of parts that each have a `text`, as a list of texts."""
    parts: TypeAdapter[list[Any]] = TypeAdapter(Annotated[list[part], Field(fail_fast=True)])

    def texts(content: object) -> list[str]:
        if not isinstance(content, list):
            return [check_text(content)]
        return [item.text for item in parts.validate_python(content)]

    return PlainValidator(texts, json_schema_input_type=str | list[part])


def _medium(part: object) -> str:
    """Name a part of a message that takes a vision tower, in the spelling of any API."""
    match part:
        case {"type": "image" | "image_url" | "input_image"}:
            return "image"
        case {"type": "document", "source": {"media_type": "application/pdf"}}:
            return "PDF"
    return ""


def refuse_media(part: Any) -> Any:
    """On the words of this refusal, Claude Code takes the part out of its history."""
    if medium := _medium(part):
        rule = f"must be text: could not process {medium}, as no vision tower is served"
        raise Invalid(rule, "type")
    return part


def mode_or(named: type[Body]) -> PlainValidator:
    """Read a `tool_choice`: one of TOOL_MODES, or an object that names a function."""

    def check(value: object) -> object:
        if isinstance(value, Mapping):
            return named.model_validate(value)
        if value not in TOOL_MODES:
            modes = ", ".join(TOOL_MODES)
            raise Invalid(f"must be one of {modes}, or an object that names a function")
        return value

    described: Any = Literal["none", "auto", "required"]
    return PlainValidator(check, json_schema_input_type=described | named)


class OfFunction(Body):
    type: Literal["function"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, values: Any) -> Any:
        """The type is checked first, since another kind of tool has other keys."""
        if isinstance(values, Mapping) and values.get("type") not in (None, "function"):
            raise Invalid("must be function: this server runs no tools of its own", "type")
        return values


class FunctionName(Body):
    name: ToolName


class ChatTool(OfFunction):
    labels = ["cache_control"]  # which LiteLLM passes on from Anthropic's clients

    function: Function


class ChatToolChoice(OfFunction):
    function: FunctionName


class ChatPart(Document):
    type: Literal["text"]
    text: Text

    _is_no_medium = model_validator(mode="before")(refuse_media)


class CalledFunction(Document):
    name: Text
    arguments: Any = ""  # JSON text, or the object itself


class ChatCall(Document):
    id: Text = ""
    function: CalledFunction


class ChatMessage(Document):
    meaningful_nulls = ("content",)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[str] | None, texts_of(ChatPart)] = None
    reasoning_content: Text | None = None
    tool_calls: Annotated[list[ChatCall], Field(fail_fast=True)] = Field(default_factory=list)
    tool_call_id: Text | None = None
    other_keys: SkipJsonSchema[Any] = None

    @model_validator(mode="before")
    @classmethod
    def _keep_other_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        given = {key: value for key, value in values.items() if value is not None}
        if given.get("role") != "assistant":
            absent: dict[str, Any] = {"content": None}  # which is refused
        else:
            absent = {} if given.get("tool_calls") else {"content": ""}
        if isinstance(given.get("reasoning"), str):  # vLLM's name
            given["reasoning_content"] = given.get("reasoning_content") or given["reasoning"]
            if given.pop("reasoning") not in ("", given["reasoning_content"]):
                raise Invalid("differs from reasoning_content", "reasoning")
        others = {key: given[key] for key in given if key not in cls.model_fields}
        return absent | given | {"other_keys": others}

    def message(self) -> Message:
        calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        return Message(
            role=self.role,
            texts=self.content,
            reasoning=self.reasoning_content,
            calls=calls,
            call_id=self.tool_call_id,
            other_keys=self.other_keys,
        )


class Thinking(Body):
    type: Literal["enabled", "disabled"]


def _as_object(value: object) -> object:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


_Thinking = Annotated[Thinking, BeforeValidator(_as_object, json_schema_input_type=bool | Thinking)]


class ChatFields(Body):
    messages: Annotated[
        list[ChatMessage], Field(fail_fast=True), listing("messages", 1, limits.MESSAGES)
    ]
    chat_template_kwargs: dict[Any, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    tools: Annotated[list[ChatTool], Field(fail_fast=True), TOOL_LIST] = Field(default_factory=list)
    tool_choice: Annotated[Any, mode_or(ChatToolChoice)] = "auto"
    reasoning_effort: Effort | None = None
    thinking: _Thinking | None = None

    @model_validator(mode="before")
    @classmethod
    def _empty_is_unset(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        keys = ("tools", "reasoning_effort", "thinking")
        return {**values, **{key: None for key in keys if values.get(key) in ("", [], {})}}

    def conversation(self) -> Conversation:
        is_named = isinstance(self.tool_choice, ChatToolChoice)
        return Conversation(
            messages=[message.message() for message in self.messages],
            tools=[tool.function for tool in self.tools],
            tool_mode="required" if is_named else self.tool_choice,
            named_tool=self.tool_choice.function.name if is_named else None,
            effort=self.reasoning_effort,
            thinking=self.thinking.type == "enabled" if self.thinking else None,
            template_variables=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )
