"""What the chat formats of DeepSeek-V3.2, V4 and V4.1 share."""

from collections.abc import Mapping
from typing import Any

from ...config.validation import shown
from ...errors import RequestError
from ...tokenizer.template import SWITCHES, Turn
from ..parsers.elements import ElementFormat, as_json
from ..reasoning import CLOSE

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"


def is_thinking(variables: Mapping[str, Any], by_default: bool = False) -> bool:
    given = {name: variables[name] for name in SWITCHES if variables.get(name) is not None}
    for name, value in given.items():
        if not isinstance(value, bool):
            raise RequestError(
                f"chat_template_kwargs.{name} must be true or false; got {shown(value)}"
            )
    if len(set(given.values())) > 1:
        raise RequestError(f"chat_template_kwargs has {' and '.join(given)}, which disagree")
    return any(given.values()) if given else by_default


def check_last(turns: list[Turn], adds_prompt: bool) -> None:
    """Refuse to open an answer while the last one's calls have no results."""
    if adds_prompt:
        results_from(turns, len(turns))


def tool_lines(tools: list[dict[str, Any]]) -> str:
    return "".join(as_json(tool["function"]) + "\n" for tool in tools)


def answer_text(calls: ElementFormat, turn: Turn, keeps_reasoning: bool) -> str:
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    invocations = [calls.invocation(item["name"], item["arguments"]) for item in functions]
    thought = turn.get("reasoning_content", "") + CLOSE if keeps_reasoning else ""
    section = calls.lead + calls.section(invocations) if invocations else ""
    return thought + (turn["content"] or "") + section + EOS


def results_from(turns: list[Turn], start: int) -> list[Turn]:
    """Return the run of tool results from `start` on. Each call must have one, as none is named."""
    stop = start
    while stop < len(turns) and turns[stop]["role"] == "tool":
        stop += 1
    follows_answer = start > 0 and turns[start - 1]["role"] == "assistant"
    calls = turns[start - 1].get("tool_calls", ()) if follows_answer else ()
    if stop - start != len(calls):
        raise RequestError(
            f"an answer has {stop - start} tool results for {len(calls)} calls; each call needs one"
        )
    return turns[start:stop]
