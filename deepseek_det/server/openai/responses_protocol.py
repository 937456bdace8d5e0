"""The body of /v1/responses, and the chat that it stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, TypeAdapter, model_validator

from ...chat.reasoning import Effort
from ...chat.tools import FlatNamedChoice, FlatTool, Schema, ToolName, mode_or, tool_list
from ...config.validation import Invalid, check_text, integer
from ...generation import limits
from ...generation.protocol import (
    ALWAYS_OFF,
    LABELS,
    Body,
    CacheSalt,
    FieldNames,
    Rid,
    Seed,
    SharedSampling,
    TokenCount,
    listing,
)
from ...tokenizer.template import Turn
from ..protocol import StreamOptions, Text

# For the chat's refusals.
NAMES = FieldNames(
    renamed={
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }
)


class _Part(Body):
    labels = ["annotations", "logprobs", "parsed"]  # of an answer that is sent back

    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: Text

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, values: Any) -> Any:
        """First, since another kind of part has other keys."""
        if isinstance(values, Mapping) and not str(values.get("type", "text")).endswith("text"):
            raise Invalid("must be input_text or output_text", "type")
        return values


_PARTS = TypeAdapter(Annotated[list[_Part], Field(fail_fast=True)])


def _texts(content: object) -> list[str]:
    if not isinstance(content, list):
        return [check_text(content)]
    return [part.text for part in _PARTS.validate_python(content)]


_Texts = Annotated[list[str], PlainValidator(_texts, json_schema_input_type=Text | list[_Part])]


class _Item(Body):
    labels = ["type", "id", "status", "phase", "parsed_arguments", "summary"]


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: _Texts = Field(default_factory=list)


class _Call(_Item):
    type: Literal["function_call"]
    call_id: Text
    name: ToolName
    arguments: Text


class _Result(_Item):
    type: Literal["function_call_output"]
    call_id: Text
    output: _Texts


_KINDS: dict[str, type[_Item]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _Result,
}


def _item(value: object) -> _Item:
    kind = (value.get("type") if isinstance(value, Mapping) else None) or "message"
    if not isinstance(kind, str) or kind not in _KINDS:
        raise Invalid(f"must be one of {', '.join(_KINDS)}", "type")
    return _KINDS[kind].model_validate(value)


_ITEMS: TypeAdapter[list[_Item]] = TypeAdapter(
    Annotated[
        list[Annotated[Any, PlainValidator(_item)]],
        Field(fail_fast=True),
        listing("items", 1, limits.MESSAGES),
    ]
)


def _items(value: object) -> list[_Item]:
    if isinstance(value, str):
        value = [{"role": "user", "content": check_text(value)}]
    return _ITEMS.validate_python(value)


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _answer_in(turns: list[Turn], *later_keys: str) -> Turn:
    """An answer is one turn: reasoning, text and calls. `later_keys` show that a new one begins."""
    last = turns[-1] if turns else {}
    if last.get("role") != "assistant" or any(key in last for key in later_keys):
        turns.append({"role": "assistant"})
    return turns[-1]


def _turns(items: list[_Item]) -> list[Turn]:
    turns: list[Turn] = []
    for item in items:
        if isinstance(item, _Reasoning) and item.content:
            turn = _answer_in(turns, "reasoning_content", "content", "tool_calls")
            turn["reasoning_content"] = "".join(item.content)
        elif isinstance(item, _Message) and item.role == "assistant":
            # Text after a call is of the same answer, since the call has no result yet.
            follows_call = bool(turns) and "tool_calls" in turns[-1]
            turn = turns[-1] if follows_call else _answer_in(turns, "content")
            turn.setdefault("content", []).extend(item.content)
        elif isinstance(item, _Message):
            turns.append({"role": item.role, "content": _parts(item.content)})
        elif isinstance(item, _Call):
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            _answer_in(turns).setdefault("tool_calls", []).append(call)
        elif isinstance(item, _Result):
            result = {"tool_call_id": item.call_id, "content": _parts(item.output)}
            turns.append({"role": "tool", **result})
    for turn in turns:
        if turn["role"] == "assistant" and "content" in turn:
            turn["content"] = "".join(turn["content"])
    return turns


def _with_instructions(instructions: str, turns: list[Turn]) -> list[Turn]:
    """In one system message, since gpt-oss's template drops a second."""
    if not instructions:
        return turns
    texts = [instructions]
    if turns and turns[0]["role"] in ("system", "developer"):
        texts += [part["text"] for part in turns[0]["content"]]
        turns = turns[1:]
    return [{"role": "system", "content": "\n\n".join(texts)}, *turns]


class _Format(Body):
    labels = ["description"]

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Text = ""
    schema_: Schema | None = Field(default=None, alias="schema")
    strict: bool = True

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise Invalid("must have a schema if, and only if, its type is json_schema")
        return self


class _TextOptions(Body):
    format: _Format = Field(default_factory=_Format)
    verbosity: Literal["medium"] = "medium"


class _ReasoningOptions(Body):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None  # the choice is the whole text, and no summary


class ResponsesRequest(SharedSampling):
    labels = LABELS
    always_off = [*ALWAYS_OFF, "top_logprobs"]

    model: Text | None = None
    input: Annotated[
        Any,
        PlainValidator(
            _items, json_schema_input_type=Text | list[_Message | _Reasoning | _Call | _Result]
        ),
    ]
    instructions: Text = ""
    metadata: dict[str, str] = Field(default_factory=dict)
    max_output_tokens: TokenCount | None = None
    tools: Annotated[list[FlatTool], Field(fail_fast=True), tool_list()] = Field(
        default_factory=list
    )
    tool_choice: Annotated[Any, mode_or(FlatNamedChoice)] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = Field(default_factory=_TextOptions)
    reasoning: _ReasoningOptions = Field(default_factory=_ReasoningOptions)
    # It asks for reasoning that can be sent back, which the plain text can.
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(fail_fast=True)] = Field(
        default_factory=list
    )
    truncation: Literal["disabled"] = "disabled"
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: Annotated[int, integer(1, 1)] = 1
    seed: Seed | None = None
    rid: Rid | None = None
    cache_salt: CacheSalt = ""
    chat_template_kwargs: dict[Any, Any] = Field(default_factory=dict)

    @classmethod
    def check_other_key(cls, key: Any, value: object) -> None:
        if key in ("store", "previous_response_id", "conversation") and value:
            raise Invalid("is not supported: nothing is stored, so send every item in input", key)
        super().check_other_key(key, value)

    def as_chat(self) -> dict[str, Any]:
        shared = {*SharedSampling.model_fields, "seed", "rid", "stream", "chat_template_kwargs"}
        shared.add("cache_salt")
        fields = {name: getattr(self, name) for name in self.model_fields_set & shared}
        choice = self.tool_choice
        if isinstance(choice, FlatNamedChoice):
            choice = {"function": {"name": choice.name}}
        form = self.text.format
        schema = None if form.schema_ is None else {"schema": form.schema_}
        return fields | {
            "messages": _with_instructions(self.instructions, _turns(self.input)),
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": tool.given} for tool in self.tools],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": {"type": form.type, "json_schema": schema},
            "reasoning_effort": self.reasoning.effort,
        }
