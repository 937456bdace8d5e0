"""What the chat formats of DeepSeek-V3.2 and V4 share."""

from collections.abc import Mapping
from typing import Any

from ...config.validation import shown
from ...errors import RequestError
from ...tokenizer.template import SWITCHES, Turn
from ..parsers.dsml import DsmlFormat, as_json
from ..reasoning import CLOSE

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"


def is_thinking(variables: Mapping[str, Any]) -> bool:
    given = {name: variables[name] for name in SWITCHES if variables.get(name) is not None}
    for name, value in given.items():
        if not isinstance(value, bool):
            raise RequestError(
                f"chat_template_kwargs.{name} must be true or false; got {shown(value)}"
            )
    if len(set(given.values())) > 1:
        raise RequestError(f"chat_template_kwargs has {' and '.join(given)}, which disagree")
    return any(given.values())


def check_last(turns: list[Turn], adds_prompt: bool) -> None:
    if adds_prompt and turns[-1]["role"] not in ("user", "tool"):
        raise RequestError(
            "the last must be a user's message or a tool's result, "
            "unless continue_final_message is set"
        )


def tool_lines(tools: list[dict[str, Any]]) -> str:
    return "".join(as_json(tool["function"]) + "\n" for tool in tools)


def _invocation(notation: DsmlFormat, call: Any, path: str) -> str:
    function = call["function"]
    arguments = function["arguments"]
    if not isinstance(arguments, dict | None):
        raise RequestError(f"{path}.function.arguments must be a JSON object")
    return notation.invocation(function["name"], arguments or {})


def answer_text(notation: DsmlFormat, turn: Turn, keeps_reasoning: bool, path: str) -> str:
    reasoning = turn.get("reasoning_content", "")
    calls = [
        _invocation(notation, call, f"{path}.tool_calls[{index}]")
        for index, call in enumerate(turn.get("tool_calls", ()))
    ]
    thought = reasoning + CLOSE if keeps_reasoning else ""
    section = notation.lead + notation.section(calls) if calls else ""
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
            f"messages[{start}] starts {stop - start} tool results for {len(calls)} calls; "
            "each call of the message before needs one"
        )
    return turns[start:stop]
