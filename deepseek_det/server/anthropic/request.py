"""The body of /v1/messages, and the `Conversation` that it holds."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from ...chat.chat import Chat
from ...chat.conversation import Conversation
from ...chat.reasoning import Effort
from ...chat.tools import Function, ToolName
from ...config.validation import Invalid
from ...generation import limits
from ...generation.protocol import LABELS, Body, Stops, Text, TokenCount, listing, refusal
from ...generation.schemas import Schema
from ..openai.chat_fields import TOOL_LIST
from ..openai.request import OpenAIRequest
from .blocks import BlockMessage, TextBlocks, as_reminder, system_messages

# Anthropic runs the tools whose types start so. The model is not shown them.
HOSTED_SEARCH = "tool_search_tool"
HOSTED = ("web_search", "web_fetch", "code_execution", HOSTED_SEARCH)
_MODES: dict[str, Any] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class Tool(Body):
    labels = ["cache_control", "eager_input_streaming", "allowed_callers"]

    type: Text = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: Schema | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False

    @model_validator(mode="before")
    @classmethod
    def _has_a_known_type(cls, values: Any) -> Any:
        kind = values.get("type") if isinstance(values, Mapping) else None
        if str(kind).startswith(HOSTED):
            return {"type": kind, "name": values.get("name")}
        if kind not in (None, "custom"):
            raise Invalid("must be custom: the model knows none of Anthropic's own tools", "type")
        return values

    def function(self) -> Function:
        schema = self.input_schema
        if self.input_examples:
            schema = (schema or {}) | {"examples": self.input_examples}
        keys = {"name": self.name, "description": self.description, "parameters": schema}
        return Function.read(keys | {"strict": self.strict})


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Body):
    labels = ["budget_tokens", "display"]

    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class _KeepThinking(Body):
    """The one edit of the context that removes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Body):
    edits: Annotated[list[_KeepThinking], Field(fail_fast=True)] = Field(default_factory=list)


class MessagesRequest(OpenAIRequest):
    labels = [*LABELS, "cache_control", "inference_geo", "speed"]

    n: Literal[1] = 1
    max_new_tokens: TokenCount | None = Field(None, alias="max_tokens")
    stop: Stops = Field(default_factory=list, alias="stop_sequences")
    messages: Annotated[
        list[BlockMessage], Field(fail_fast=True), listing("messages", 1, limits.MESSAGES)
    ]
    system: TextBlocks = Field(default_factory=list)
    tools: Annotated[list[Tool], Field(fail_fast=True), TOOL_LIST] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    context_management: ContextManagement | None = None
    chat_template_kwargs: dict[Any, Any] = Field(default_factory=dict)

    def _functions(self) -> list[Function]:
        """Return the tools that the model is shown. A deferred one waits for its reference."""
        shows_all = any(tool.type.startswith(HOSTED_SEARCH) for tool in self.tools)
        referred = {name for message in self.messages for name in message.referred_tools()}
        return [
            tool.function()
            for tool in self.tools
            if tool.type == "custom"
            if shows_all or not tool.defer_loading or tool.name in referred
        ]

    def conversation(self, chat: Chat) -> Conversation:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            rule = "must have a name if, and only if, its type is tool"
            raise refusal("tool_choice", rule, choice.type)
        thinking = self.thinking.type != "disabled" if self.thinking else None
        is_continued = self.messages[-1].role == "assistant"
        if is_continued and thinking is None and chat.template and chat.template.thinking_switches:
            thinking = False  # or the text would be taken for the start of the reasoning
        effort = self.output_config.effort if thinking is not False else None
        if not chat.can_think:  # this API allows thinking, and never demands it
            thinking = effort = None
        form = self.output_config.format
        messages = [message for item in self.messages for message in item.messages()]
        if chat.template and not chat.template.keeps_system_in_place:
            # At the front, each new one would cost the whole cached prefix.
            messages[1:] = [as_reminder(m) if m.role == "system" else m for m in messages[1:]]
        return Conversation(
            messages=[*system_messages(self.system), *messages],
            tools=self._functions(),
            tool_mode=_MODES[choice.type],
            named_tool=choice.name,
            parallel_calls=not choice.disable_parallel_tool_use,
            answer_schema=form.schema_ if form else None,
            effort=effort,
            thinking=thinking,
            template_variables=self.chat_template_kwargs,
            continue_final_message=is_continued,
            schema_field="output_config.format",
            effort_field="output_config.effort",
        )
