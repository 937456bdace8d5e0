"""DeepSeek-V3.2's chat format. Its checkpoint describes that in Python, and has no template."""

from collections.abc import Mapping
from typing import Any

from ...errors import RequestError
from ..parsers.elements import V32_FORMAT
from ..reasoning import CLOSE, OPEN
from .deepseek_turns import (
    ASSISTANT,
    BOS,
    USER,
    answer_text,
    is_thinking,
    results_from,
    tool_lines,
)

ARCHITECTURE = "DeepseekV32ForCausalLM"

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


def _listing(tools: list[dict[str, Any]] | None) -> str:
    return TOOLS_HEAD + tool_lines(tools) + TOOLS_TAIL if tools else ""


def encode(variables: Mapping[str, Any]) -> str:
    """Return the prompt, given the variables that a Jinja template would get."""
    turns = variables["messages"]
    adds_prompt = variables["add_generation_prompt"]
    if adds_prompt and turns[-1]["role"] not in ("user", "tool"):  # only those write a cue
        raise RequestError(
            "the last must be a user's message or a tool's result, "
            "unless continue_final_message is set"
        )
    # Only the answers to the last question keep their reasoning.
    questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    thinks_from = max(questions, default=0) if is_thinking(variables) else len(turns)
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
            results = [f"<result>{item['content']}</result>" for item in results_from(turns, index)]
            pieces.append("\n".join(["\n\n<function_results>", *results, "</function_results>"]))
            cue = "\n\n" + (OPEN if thinks else CLOSE)
            index += len(results) - 1
        elif turn["role"] == "assistant":
            pieces.append(answer_text(V32_FORMAT, turn, thinks))
        else:
            pieces.append(turn["content"])
        index += 1
    return "".join(pieces) + (cue if adds_prompt else "")
