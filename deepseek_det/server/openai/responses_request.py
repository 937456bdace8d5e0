"""The body of /v1/responses, and the `Conversation` that it holds."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ...chat.conversation import Conversation, Message, ToolCall
from ...chat.reasoning import Effort
from ...chat.tools import ToolName
from ...config.validation import Invalid, check_text, integer, one_of_types
from ...errors import RequestError
from ...generation import limits
from ...generation.protocol import ALWAYS_OFF, Body, Text, TokenCount, listing
from ...generation.schemas import Schema
from .chat_fields import mode_or, refuse_media, texts_of
from .request import Format, OpenAIRequest
from .responses_tools import INPUT, SEARCH, ClientTool, Tools, qualified

# OpenAI's models are trained on this setting. Others are told of it.
VERBOSITIES = {"low": "Keep your answers brief.", "medium": "", "high": "Answer in full detail."}
# These add what only a hosted tool would give, or reasoning that can be sent back, as ours can.
Included = Literal[
    "reasoning.encrypted_content",
    "code_interpreter_call.outputs",
    "file_search_call.results",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class ItemPart(Body):
    labels = ["annotations", "logprobs", "parsed"]  # of an answer that is sent back

    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: Text

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, values: Any) -> Any:
        """The type is checked first, since another kind of part has other keys."""
        refuse_media(values)
        if isinstance(values, Mapping) and not str(values.get("type", "text")).endswith("text"):
            raise Invalid("must be input_text or output_text", "type")
        return values


_Texts = Annotated[list[str], texts_of(ItemPart)]


class _Item(Body):
    labels = ["type", "id", "status", "phase", "parsed_arguments"]


class MessageItem(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts


class SummaryPart(Body):
    labels = ["type"]

    text: Text


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: _Texts = Field(default_factory=list)
    summary: Annotated[list[str], texts_of(SummaryPart)] = Field(default_factory=list)

    @property
    def text(self) -> str:
        """A proxy between the client and the server may have moved the text into the summary."""
        return "".join(self.content) or "\n\n".join(self.summary)


class CallItem(_Item):
    call_id: Text

    def call(self) -> ToolCall:
        raise NotImplementedError


class FunctionCall(CallItem):
    type: Literal["function_call"]
    namespace: ToolName | None = None
    name: ToolName
    arguments: Text

    def call(self) -> ToolCall:
        return ToolCall(self.call_id, qualified(self.namespace, self.name), self.arguments)


class CustomCall(CallItem):
    type: Literal["custom_tool_call"]
    namespace: ToolName | None = None
    name: ToolName
    input: Text

    def call(self) -> ToolCall:
        arguments = json.dumps({INPUT: self.input}, ensure_ascii=False)
        return ToolCall(self.call_id, qualified(self.namespace, self.name), arguments)


class SearchCall(CallItem):
    type: Literal["tool_search_call"]
    execution: Literal["client"] = "client"
    arguments: dict[str, Any]

    def call(self) -> ToolCall:
        return ToolCall(self.call_id, SEARCH, json.dumps(self.arguments, ensure_ascii=False))


class ResultItem(_Item):
    labels = [*_Item.labels, "name", "namespace"]  # of its call

    call_id: Text

    @property
    def texts(self) -> list[str]:
        raise NotImplementedError


class CallOutput(ResultItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    output: _Texts

    @property
    def texts(self) -> list[str]:
        return self.output


class SearchOutput(ResultItem):
    """The tools that a search has found, which are offered from then on."""

    type: Literal["tool_search_output"]
    execution: Literal["client"] = "client"
    tools: Tools

    @cached_property
    def found(self) -> list[ClientTool]:
        return [found for tool in self.tools for found in tool.client_tools()]

    @property
    def texts(self) -> list[str]:
        return [json.dumps({"available_tools": [tool.function.name for tool in self.found]})]


_AnyItem: Any = one_of_types(
    message=MessageItem,
    reasoning=ReasoningItem,
    function_call=FunctionCall,
    function_call_output=CallOutput,
    custom_tool_call=CustomCall,
    custom_tool_call_output=CallOutput,
    tool_search_call=SearchCall,
    tool_search_output=SearchOutput,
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
        follows_call = any(isinstance(earlier, CallItem) for earlier in answer[:3])
        return follows_call or isinstance(answer[-1], ReasoningItem)
    return isinstance(item, CallItem)


def _as_message(items: list[_Item]) -> Message:
    first = items[0]
    if isinstance(first, ResultItem):
        return Message(role="tool", texts=first.texts, call_id=first.call_id)
    if isinstance(first, MessageItem) and first.role != "assistant":
        return Message(role=first.role, texts=first.content)
    texts = ["".join(item.content) for item in items if isinstance(item, MessageItem)]
    calls = [item for item in items if isinstance(item, CallItem)]
    return Message(
        role="assistant",
        texts=["".join(texts)] if texts else None,
        reasoning=first.text if isinstance(first, ReasoningItem) else None,
        calls=[item.call() for item in calls],
    )


def _messages(items: list[_Item]) -> list[Message]:
    """Group the items into messages. An answer's reasoning, text and calls make one message."""
    groups: list[list[_Item]] = []
    for item in items:
        if isinstance(item, ReasoningItem) and not item.text:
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
    """Instructions join a first system message, since most formats have one."""
    if not instructions:
        return messages
    texts = [instructions]
    if messages and messages[0].role in ("system", "developer"):
        texts += messages[0].texts or ()
        messages = messages[1:]
    return [Message(role="system", texts=["\n\n".join(texts)]), *messages]


class NamedChoice(Body):
    type: Literal["function", "custom"]
    namespace: ToolName | None = None
    name: ToolName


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
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # the whole text is returned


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
    tools: Tools = Field(default_factory=list)
    tool_choice: Annotated[Any, mode_or(NamedChoice)] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: list[Included] = Field(default_factory=list, fail_fast=True)
    truncation: Literal["disabled"] = "disabled"
    chat_template_kwargs: dict[Any, Any] = Field(default_factory=dict)

    @classmethod
    def check_other_key(cls, key: Any, value: object) -> None:
        if key in ("previous_response_id", "conversation") and value:
            raise Invalid("is not supported: nothing is stored, so send every item in input", key)
        super().check_other_key(key, value)

    @cached_property
    def _listed_tools(self) -> list[ClientTool]:
        listed = [found for tool in self.tools for found in tool.client_tools()]
        names = {tool.function.name for tool in listed}
        searches = (item for item in self.input if isinstance(item, SearchOutput))
        found = {tool.function.name: tool for item in searches for tool in item.found}
        listed += [tool for name, tool in found.items() if name not in names]
        if len(listed) > limits.TOOLS:
            raise RequestError(f"tools may have at most {limits.TOOLS} tools, in all namespaces")
        return listed

    @property
    def client_tools(self) -> dict[str, ClientTool]:
        return {tool.function.name: tool for tool in self._listed_tools}

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        is_named = isinstance(choice, NamedChoice)
        instructions = "\n\n".join(
            filter(None, [self.instructions, VERBOSITIES[self.text.verbosity]])
        )
        return Conversation(
            messages=_with_instructions(instructions, _messages(self.input)),
            tools=[tool.function for tool in self._listed_tools],
            tool_mode="required" if is_named else choice,
            named_tool=qualified(choice.namespace, choice.name) if is_named else None,
            parallel_calls=self.parallel_tool_calls,
            answer_schema=self.text.format.enforced,
            effort=self.reasoning.effort,
            template_variables=self.chat_template_kwargs,
            messages_field="input",
            schema_field="text.format",
            effort_field="reasoning.effort",
        )
