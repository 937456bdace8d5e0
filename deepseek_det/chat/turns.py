"""Puts a conversation's messages and tools into the form that a template takes.

What a template would drop is put where it shows. DeepSeek's own templates list no tools, SmolLM2's
knows of no calls, and gpt-oss's writes one system message, and one call of each answer.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ..errors import RequestError
from ..generation.protocol import refusal
from ..tokenizer.template import EMPTY_FUNCTION, ChatTemplate, Turn
from .conversation import Conversation, Message, ToolCall
from .history import paired, with_numbered_ids
from .parsers.answer_format import AnswerFormat
from .parsers.call_formats import CallFormat, ParsedCall, as_object
from .quoting import Quoter
from .tools import Function

GAP = "\n\n"  # between texts that come to share a message
_EXAMPLE = ParsedCall("tool_name", '{"argument": "value"}', 0)
# Clients add these keys to a message, and none is part of what was said.
_LABELS = ("annotations", "cache_control", "id", "name", "parsed", "provider_specific_fields")


def _check_keys(message: Message, template: ChatTemplate, field: str) -> None:
    for key, value in message.other_keys.items():
        if key not in _LABELS and value not in ("", [], {}, False) and not template.names(key):
            raise refusal(field, "has a key that the chat template does not read", key)


def _listing(tools: Sequence[Function], calls: CallFormat, quoter: Quoter) -> str:
    lines = [json.dumps(quoter.value(tool.given), ensure_ascii=False) for tool in tools]
    example = calls.write([_EXAMPLE])
    return "\n".join(["You can call these tools:", *lines, "", "To call one, write:", example])


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0].role != "system":
        return [Message(role="system", texts=[text]), *messages]
    return [replace(messages[0], texts=[messages[0].text + GAP + text]), *messages[1:]]


def _with_system_as_question(messages: list[Message]) -> list[Message]:
    """Make a system message the user's where V3.2 would write it into the answer that follows."""
    kept: list[Message] = []
    for is_system, run in groupby(messages, lambda message: message.role == "system"):
        if not (is_system and kept and kept[-1].role in ("user", "tool")):
            kept += run
            continue
        question = [kept.pop()] if kept[-1].role == "user" else []
        texts = [message.text for message in (*question, *run)]
        kept.append(Message(role="user", texts=[GAP.join(texts)]))
    return kept


def _with_system_shown(messages: list[Message], template: ChatTemplate) -> list[Message]:
    if not template.writes_system:
        return [replace(m, role="user") if m.role == "system" else m for m in messages]
    later = [message.text for message in messages[1:] if message.role == "system"]
    if not later:
        return messages
    if template.writes_later_system:
        return messages if template.takes_system_last else _with_system_as_question(messages)
    others = [messages[0], *(message for message in messages[1:] if message.role != "system")]
    return _with_system_text(others, GAP.join(later))


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Split an answer into one for each call, which its result follows."""
    waiting: list[ToolCall] = []
    for message in messages:
        if waiting and message.role != "tool":
            break
        yield replace(message, calls=message.calls[:1])
        if waiting:
            yield Message(role="assistant", texts=None, calls=[waiting.pop()])
        elif message.calls:
            waiting = message.calls[:0:-1]
    if waiting:
        raise RequestError("the chat template takes several calls only if each has its result")


def _text_apart(message: Message) -> list[Message]:
    if not (message.calls and message.text):
        return [message]
    return [replace(message, calls=[]), Message(role="assistant", texts=None, calls=message.calls)]


def _with_analysis(messages: list[Message]) -> Iterator[Message]:
    """Move the reasoning that led to a call into the content, where gpt-oss's template looks.

    It drops that content once a final answer has followed, so the text then stands apart.
    """
    finals = [i for i, m in enumerate(messages) if m.role == "assistant" and not m.calls]
    for index, message in enumerate(messages):
        if finals and index < finals[-1]:
            yield from _text_apart(message)
        elif message.calls and message.reasoning and "thinking" not in message.other_keys:
            text = GAP.join(filter(None, [message.reasoning, message.text]))
            yield replace(message, texts=[text])
        else:
            yield message


def _as_call(call: ToolCall, number: int) -> ParsedCall:
    arguments = call.arguments or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ParsedCall(call.name, arguments, number)


def _with_calls_as_text(
    messages: list[Message], calls: CallFormat | None, only_with_text: bool = False
) -> Iterator[Message]:
    count = 0
    for message in messages:
        if message.calls and (message.text or not only_with_text):
            if calls is None:
                raise RequestError("the chat template leaves calls out; see --tool-call-parser")
            made = [_as_call(call, count + place) for place, call in enumerate(message.calls)]
            count += len(made)
            text = calls.lead.join(filter(None, [message.text, calls.write(made)]))
            message = replace(message, texts=[text], calls=[])
        yield message


def _with_calls_shown(
    messages: list[Message], template: ChatTemplate, answer_format: AnswerFormat
) -> list[Message]:
    calls = answer_format.calls
    if calls and calls.is_numbered:
        messages = with_numbered_ids(messages)
    if not template.writes_calls:
        messages = list(_with_calls_as_text(messages, calls))
    elif not template.writes_parallel_calls:
        messages = list(_one_call_each(messages))
    if answer_format.is_harmony:
        messages = list(_with_analysis(messages))
    elif not template.writes_text_with_calls:
        if calls and not calls.open_is_optional:
            messages = list(_with_calls_as_text(messages, calls, only_with_text=True))
        messages = [part for message in messages for part in _text_apart(message)]
    if template.writes_results:
        return messages
    return [replace(m, role="user") if m.role == "tool" else m for m in messages]


def _as_turn(message: Message, template: ChatTemplate, quoter: Quoter) -> Turn:
    turn = message.as_json()
    if message.calls and not message.text:
        turn["content"] = None if template.takes_null_content else ""
    elif isinstance(turn["content"], list) and turn["role"] not in template.roles_with_parts:
        turn["content"] = message.text
    for call in turn["tool_calls"] if message.calls else ():
        arguments = call["function"]["arguments"]
        if template.parses_arguments:  # JSON's escapes may have hidden a token
            call["function"]["arguments"] = quoter.value(as_object(arguments))
        elif not isinstance(arguments, str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return turn


def as_turns(
    conversation: Conversation, template: ChatTemplate, answer_format: AnswerFormat, quoter: Quoter
) -> list[Turn]:
    field = conversation.messages_field
    for index, message in enumerate(conversation.messages):
        _check_keys(message, template, f"{field}[{index}]")
    messages = [
        replace(message, role="system") if message.role == "developer" else message
        for message in paired(conversation.messages, field)
    ]
    continued = messages[-1] if conversation.continue_final_message else None
    messages = [quoter.message(message, message is continued) for message in messages]
    messages = _with_calls_shown(messages, template, answer_format)
    tools = conversation.offered_tools
    if tools and answer_format.calls and not template.shows_tools:
        messages = _with_system_text(messages, _listing(tools, answer_format.calls, quoter))
    messages = _with_system_shown(messages, template)
    return [_as_turn(message, template, quoter) for message in messages]


def tools_for_template(tools: Sequence[Function], template: ChatTemplate) -> list[dict[str, Any]]:
    functions = [tool.given for tool in tools]
    if template.shows_tools and not template.shows_bare_tools:
        functions = [function | EMPTY_FUNCTION | function for function in functions]
    return [{"type": "function", "function": function} for function in functions]
