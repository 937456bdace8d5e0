"""Puts tools, calls and results into a chat whose template would drop them.

DeepSeek's own templates list no tools, and SmolLM2's knows of none of the three.
"""

import json
from collections.abc import Sequence
from typing import Any

from ..generation.protocol import OWN_NAMES
from ..tokenizer.template import EMPTY_FUNCTION, ChatTemplate, Turn
from .parsers.call_formats import Call, CallFormat
from .tools import Tool

_EXAMPLE = Call("tool_name", '{"argument": "value"}', 0)


def tools_for_template(tools: Sequence[Tool], template: ChatTemplate) -> list[dict[str, Any]]:
    functions = [tool.function.given for tool in tools]
    if template.shows_tools and not template.shows_bare_tools:
        functions = [function | EMPTY_FUNCTION | function for function in functions]
    return [{"type": "function", "function": function} for function in functions]


def _text_of(turn: Turn) -> str:
    content = turn["content"] or ""
    return content if isinstance(content, str) else " ".join(part["text"] for part in content)


def _listing(tools: Sequence[Tool], calls: CallFormat) -> str:
    lines = [json.dumps(tool.function.given, ensure_ascii=False) for tool in tools]
    example = calls.write([_EXAMPLE])
    return "\n".join(["You can call these tools:", *lines, "", "To call one, write:", example])


def _as_call(sent: Any, number: int, path: str) -> Call:
    function = sent.get("function") if isinstance(sent, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise OWN_NAMES.refuse(path, "must have a function with a name", sent)
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return Call(function["name"], arguments, number)


def _with_calls_as_text(turns: list[Turn], calls: CallFormat) -> list[Turn]:
    written = []
    count = 0
    for index, turn in enumerate(turns):
        if "tool_calls" in turn:
            made = [
                _as_call(call, count + place, f"messages[{index}].tool_calls[{place}]")
                for place, call in enumerate(turn["tool_calls"])
            ]
            count += len(made)
            text = calls.lead.join(filter(None, [_text_of(turn), calls.write(made)]))
            turn = {key: turn[key] for key in turn if key != "tool_calls"} | {"content": text}
        written.append(turn)
    return written


def with_tools(
    turns: list[Turn], tools: Sequence[Tool], template: ChatTemplate, calls: CallFormat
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
