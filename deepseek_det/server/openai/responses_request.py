"""The body of /v1/responses, and the `Conversation` that it holds."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ...chat.conversation import Conversation, Message, ToolCall
from ...chat.reasoning import Effort
from ...chat.tools import Function, ToolName
from ...config.validation import Invalid, check_text, integer, one_of_types
from ...generation import limits
from ...generation.protocol import ALWAYS_OFF, Body, Text, TokenCount, listing
from ...generation.schemas import Schema
from .chat_fields import TOOL_LIST, FunctionName, OfFunction, mode_or, refuse_image, texts_of
from .request import Format, OpenAIRequest


class ItemPart(Body):
    labels = ["annotations", "logprobs", "parsed"]  # of an answer that is sent back

    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: Text

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, values: Any) -> Any:
        """The type is checked first, since another kind of part has other keys."""
        refuse_image(values)
        if isinstance(values, Mapping) and not str(values.get("type", "text")).endswith("text"):
            raise Invalid("must be input_text or output_text", "type")
        return values


_Texts = Annotated[list[str], texts_of(ItemPart)]


class _Item(Body):
    labels = ["type", "id", "status", "phase", "parsed_arguments", "summary"]


class MessageItem(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: _Texts = Field(default_factory=list)


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: Text
    name: ToolName
    arguments: Text


class ResultItem(_Item):
    type: Literal["function_call_output"]
    call_id: Text
    output: _Texts


_AnyItem: Any = one_of_types(
    message=MessageItem,
    reasoning=ReasoningItem,
    function_call=CallItem,
    function_call_output=ResultItem,
)


def _as_items(value: object) -> object:
    return [{"role": "user", "content": check_text(value)}] if isinstance(value, str) else value


def _is_the_assistants(item: _Item) -> bool:
    return (
        item.role == "assistant"
        if isinstance(item, MessageItem)
        else not isinstance(item, ResultItem)
    )


def _continues(answer: list[_Item], item: _Item) -> bool:
    """Return whether one of the assistant's items belongs to the answer before it."""
    if isinstance(item, MessageItem):
        # Text after a call belongs to the same answer, since the call has no result yet.
        follows_call = any(isinstance(earlier, CallItem) for earlier in answer)
        return follows_call or isinstance(answer[-1], ReasoningItem)
    return isinstance(item, CallItem)


def _as_message(items: list[_Item]) -> Message:
    first = items[0]
    if isinstance(first, ResultItem):
        return Message(role="tool", texts=first.output, call_id=first.call_id)
    if isinstance(first, MessageItem) and first.role != "assistant":
        return Message(role=first.role, texts=first.content)
    texts = ["".join(item.content) for item in items if isinstance(item, MessageItem)]
    calls = [item for item in items if isinstance(item, CallItem)]
    return Message(
        role="assistant",
        texts=["".join(texts)] if texts else None,
        reasoning="".join(first.content) if isinstance(first, ReasoningItem) else None,
        calls=[ToolCall(call.call_id, call.name, call.arguments) for call in calls],
    )


def _messages(items: list[_Item]) -> list[Message]:
    """Group the items into messages. An answer's reasoning, text and calls make one message."""
    groups: list[list[_Item]] = []
    for item in items:
        if isinstance(item, ReasoningItem) and not item.content:
            continue
        is_answering = (
            bool(groups) and _is_the_assistants(groups[-1][0]) and _is_the_assistants(item)
        )
        if is_answering and _continues(groups[-1], item):
            groups[-1].append(item)
        else:
            groups.append([item])
    return list(map(_as_message, groups))


def _with_instructions(instructions: str, messages: list[Message]) -> list[Message]:
    """Instructions join a first system message, since gpt-oss's template drops a second."""
    if not instructions:
        return messages
    texts = [instructions]
    if messages and messages[0].role in ("system", "developer"):
        texts += messages[0].texts or ()
        messages = messages[1:]
    return [Message(role="system", texts=["\n\n".join(texts)]), *messages]


class FunctionTool(Function, OfFunction):
    always_off = ["defer_loading"]

    type: Literal["function"]


class FunctionChoice(FunctionName, OfFunction):
    type: Literal["function"]


class TextFormat(Format):
    labels = ["description"]

    name: Text = ""
    schema_: Schema | None = Field(default=None, alias="schema")
    strict: bool = True

    @property
    def given_schema(self) -> Schema | None:
        return self.schema_


class TextOptions(Body):
    format: TextFormat = Field(default_factory=TextFormat)
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None  # the server's choice is the whole text, and no summary


class ResponsesRequest(OpenAIRequest):
    always_off = [*ALWAYS_OFF, "top_logprobs"]

    max_new_tokens: TokenCount | None = Field(None, alias="max_output_tokens")
    n: Annotated[int, integer(1, 1)] = 1
    input: Annotated[
        list[_AnyItem],
        Field(fail_fast=True),
        listing("items", 1, limits.MESSAGES),
        BeforeValidator(_as_items, json_schema_input_type=Text | list[_AnyItem]),
    ]
    instructions: Text = ""
    metadata: dict[Text, Text] = Field(default_factory=dict)
    tools: Annotated[list[FunctionTool], Field(fail_fast=True), TOOL_LIST] = Field(
        default_factory=list
    )
    tool_choice: Annotated[Any, mode_or(FunctionChoice)] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    # This asks for reasoning that can be sent back, and the plain text can.
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(fail_fast=True)] = Field(
        default_factory=list
    )
    truncation: Literal["disabled"] = "disabled"
    chat_template_kwargs: dict[Any, Any] = Field(default_factory=dict)

    @classmethod
    def check_other_key(cls, key: Any, value: object) -> None:
        if key in ("store", "previous_response_id", "conversation") and value:
            raise Invalid("is not supported: nothing is stored, so send every item in input", key)
        super().check_other_key(key, value)

    def conversation(self) -> Conversation:
        is_named = isinstance(self.tool_choice, FunctionChoice)
        return Conversation(
            messages=_with_instructions(self.instructions, _messages(self.input)),
            tools=self.tools,
            tool_mode="required" if is_named else self.tool_choice,
            named_tool=self.tool_choice.name if is_named else None,
            parallel_calls=self.parallel_tool_calls,
            answer_schema=self.text.format.enforced,
            effort=self.reasoning.effort,
            template_variables=self.chat_template_kwargs,
            messages_field="input",
            schema_field="text.format",
            effort_field="reasoning.effort",
        )
