"""DeepSeek-V3.2's chat format. Its checkpoint describes that in Python, and has no template."""

from collections.abc import Mapping
from typing import Any

from ..config.validation import shown
from ..errors import RequestError
from .parsers.dsml import FORMAT, as_json
from .reasoning import CLOSE, OPEN
from .template import SWITCHES, Turn

ARCHITECTURE = "DeepseekV32ForCausalLM"
BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"

# The model was trained on these very characters, the empty lines included.
TOOLS_HEAD = """

## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part \
of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists \
and objects should use JSON format. The "string" attribute should be set to "true" for string type \
parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
"""
TOOLS_TAIL = "</functions>\n"


def _thinks(variables: Mapping[str, Any]) -> bool:
    given = {name: variables[name] for name in SWITCHES if variables.get(name) is not None}
    for name, value in given.items():
        if not isinstance(value, bool):
            raise RequestError(
                f"chat_template_kwargs.{name} must be true or false; got {shown(value)}"
            )
    if len(set(given.values())) > 1:
        raise RequestError(f"chat_template_kwargs has {' and '.join(given)}, which disagree")
    return any(given.values())


def _listing(tools: list[dict[str, Any]] | None) -> str:
    if not tools:
        return ""
    return TOOLS_HEAD + "".join(as_json(tool["function"]) + "\n" for tool in tools) + TOOLS_TAIL


def _invocation(call: Any, path: str) -> str:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError(f"{path} must have a function with a name")
    arguments = function.get("arguments")
    if not isinstance(arguments, dict | None):
        raise RequestError(f"{path}.function.arguments must be a JSON object")
    return FORMAT.invocation(function["name"], arguments or {})


def _answer(turn: Turn, keeps_reasoning: bool, path: str) -> str:
    reasoning = turn.get("reasoning_content", "")
    if not isinstance(reasoning, str):
        raise RequestError(f"{path}.reasoning_content must be a string")
    calls = [
        _invocation(call, f"{path}.tool_calls[{index}]")
        for index, call in enumerate(turn.get("tool_calls", ()))
    ]
    thought = reasoning + CLOSE if keeps_reasoning else ""
    section = FORMAT.lead + FORMAT.section(calls) if calls else ""
    return thought + (turn["content"] or "") + section + EOS


def _results(turns: list[Turn], start: int) -> list[str]:
    """Those that follow one another from `start` on. They name no call, so none may be missing."""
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
    return ["<result>" + turn["content"] + "</result>" for turn in turns[start:stop]]


def encode(variables: Mapping[str, Any]) -> str:
    """Takes the variables of a Jinja template."""
    turns = variables["messages"]
    adds_prompt = variables["add_generation_prompt"]
    if adds_prompt and turns[-1]["role"] not in ("user", "tool"):
        raise RequestError(
            "the last must be a user's message or a tool's result, "
            "unless continue_final_message is set"
        )
    # Only the answers to the last question keep their reasoning.
    questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    thinks_from = max(questions, default=0) if _thinks(variables) else len(turns)
    index = int(turns[0]["role"] == "system")
    pieces = [BOS, turns[0]["content"] if index else "", _listing(variables["tools"])]
    cue = ""  # which opens the next answer
    while index < len(turns):
        turn = turns[index]
        thinks = index >= thinks_from
        pieces.append(cue)
        cue = ""
        if turn["role"] == "user":
            pieces += [USER, turn["content"]]
            cue = ASSISTANT + (OPEN if thinks else CLOSE)
        elif turn["role"] == "tool":
            results = _results(turns, index)
            pieces.append("\n".join(["\n\n<function_results>", *results, "</function_results>"]))
            cue = "\n\n" + (OPEN if thinks else CLOSE)
            index += len(results) - 1
        elif turn["role"] == "assistant":
            pieces.append(_answer(turn, thinks, f"messages[{index}]"))
        else:
            pieces.append(turn["content"])
        index += 1
    return "".join(pieces) + (cue if adds_prompt else "")
