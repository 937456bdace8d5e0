"""Puts a conversation's messages and tools into the form that a template takes.

What a template would drop is written as text. DeepSeek's own templates list no tools, and
SmolLM2's knows of no tools, calls or results.
"""

import json
from collections.abc import Sequence
from typing import Any

from ..generation.protocol import refusal
from ..tokenizer.template import EMPTY_FUNCTION, ChatTemplate, Turn
from .conversation import Message
from .parsers.call_formats import CallFormat, ParsedCall
from .tools import Function

_EXAMPLE = ParsedCall("tool_name", '{"argument": "value"}', 0)


def _parsed(arguments: object, field: str) -> object:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise refusal(field, "must be JSON", arguments) from None


def as_turn(message: Message, template: ChatTemplate, field: str) -> Turn:
    turn = message.as_json()
    if message.role == "developer":  # templates drop the roles that they do not know
        turn["role"] = "system"
    if turn["content"] is None and not template.takes_null_content:
        turn["content"] = ""
    elif isinstance(turn["content"], list) and turn["role"] not in template.roles_with_parts:
        turn["content"] = message.text
    if message.calls and template.parses_arguments:
        for index, call in enumerate(turn["tool_calls"]):
            path = f"{field}.tool_calls[{index}].function.arguments"
            call["function"]["arguments"] = _parsed(call["function"]["arguments"], path)
    return turn


def tools_for_template(tools: Sequence[Function], template: ChatTemplate) -> list[dict[str, Any]]:
    functions = [tool.given for tool in tools]
    if template.shows_tools and not template.shows_bare_tools:
        functions = [function | EMPTY_FUNCTION | function for function in functions]
    return [{"type": "function", "function": function} for function in functions]


def _text_of(turn: Turn) -> str:
    content = turn["content"] or ""
    return content if isinstance(content, str) else " ".join(part["text"] for part in content)


def _listing(tools: Sequence[Function], calls: CallFormat) -> str:
    lines = [json.dumps(tool.given, ensure_ascii=False) for tool in tools]
    example = calls.write([_EXAMPLE])
    return "\n".join(["You can call these tools:", *lines, "", "To call one, write:", example])


def _as_call(function: dict[str, Any], number: int) -> ParsedCall:
    arguments = function["arguments"] or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ParsedCall(function["name"], arguments, number)


def _with_calls_as_text(turns: list[Turn], calls: CallFormat) -> list[Turn]:
    written = []
    count = 0
    for turn in turns:
        if "tool_calls" in turn:
            made = [
                _as_call(call["function"], count + place)
                for place, call in enumerate(turn["tool_calls"])
            ]
            count += len(made)
            text = calls.lead.join(filter(None, [_text_of(turn), calls.write(made)]))
            turn = {key: turn[key] for key in turn if key != "tool_calls"} | {"content": text}
        written.append(turn)
    return written


def with_tools(
    turns: list[Turn], tools: Sequence[Function], template: ChatTemplate, calls: CallFormat
) -> list[Turn]:
    if not template.writes_calls:
        turns = _with_calls_as_text(turns, calls)
    if not template.writes_results:
        turns = [turn | {"role": "user"} if turn["role"] == "tool" else turn for turn in turns]
    if not tools or template.shows_tools:
        return turns
    listing = _listing(tools, calls)
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": listing}, *turns]
    return [turns[0] | {"content": f"{_text_of(turns[0])}\n\n{listing}"}, *turns[1:]]
