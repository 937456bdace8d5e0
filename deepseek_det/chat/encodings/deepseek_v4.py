"""DeepSeek-V4's chat format. Its checkpoint describes that in Python, and has no template."""

from collections.abc import Mapping
from typing import Any, get_args

from ...config.validation import shown
from ...errors import RequestError
from ...tokenizer.template import Turn
from ..parsers.elements import V4_FORMAT, ElementFormat
from ..reasoning import CLOSE, OPEN, Effort
from .deepseek_turns import (
    ASSISTANT,
    BOS,
    USER,
    answer_text,
    check_last,
    is_thinking,
    results_from,
    tool_lines,
)

ARCHITECTURE = "DeepseekV4ForCausalLM"
GAP = "\n\n"  # between texts that share a turn
SYSTEM = "<｜System｜>"  # V4.1's

# The model was trained on these very characters.
TOOLS_HEAD = """

## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, \
booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside \
<think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"""
TOOLS_TAIL = """
You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""
ABSOLUTE_MAXIMUM = """\
Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve \
the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and \
adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, \
considered alternative, and rejected hypothesis to ensure absolutely no assumption is left \
unchecked.

"""
BEYOND_MAXIMUM = """\
Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: \
exhaustively decompose the problem into its most fundamental components, trace every causal chain \
to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and \
are certain that no assumption remains unchecked and no error remains undiscovered.

"""
# In each release, these efforts open the prompt with a text.
EFFORT_PROFILES = {
    "preview": {"max": ABSOLUTE_MAXIMUM},
    "official": {
        "medium": ABSOLUTE_MAXIMUM,
        "high": ABSOLUTE_MAXIMUM,
        "xhigh": ABSOLUTE_MAXIMUM,
        "max": BEYOND_MAXIMUM,
    },
}


def _effort_text(profile: str, effort: Any) -> str:
    if effort is not None and effort not in get_args(Effort):
        raise RequestError(
            f"chat_template_kwargs.reasoning_effort must be one of {', '.join(get_args(Effort))}; "
            f"got {shown(effort)}"
        )
    return EFFORT_PROFILES[profile].get(effort, "")


def with_parts_joined(turn: Turn) -> Turn:
    if not isinstance(turn["content"], list):
        return turn
    return turn | {"content": GAP.join(part["text"] for part in turn["content"])}


def first_thought(turns: list[Turn], variables: Mapping[str, Any]) -> int:
    """Return the turn from which answers keep their reasoning. With tools, all do."""
    if variables["tools"]:
        return 0
    if variables["add_generation_prompt"]:
        return len(turns)
    return max((i for i, turn in enumerate(turns) if turn["role"] != "assistant"), default=0)


def dialogue(calls: ElementFormat, turns: list[Turn], thinks_from: int) -> str:
    """Write what follows the opening. A user's texts and tool results in a row share a turn."""
    pieces = []
    is_users_turn = False
    index = 0
    while index < len(turns):
        turn = turns[index]
        if turn["role"] == "assistant":
            thinks = index >= thinks_from
            pieces += [ASSISTANT, OPEN if thinks else CLOSE, answer_text(calls, turn, thinks)]
        elif turn["role"] == "system":
            pieces += [SYSTEM, turn["content"]]
        else:
            texts = [turn["content"]]
            if turn["role"] == "tool":
                results = results_from(turns, index)
                texts = [f"<tool_result>{result['content']}</tool_result>" for result in results]
                index += len(results) - 1
            pieces += [GAP if is_users_turn else USER, GAP.join(texts)]
        is_users_turn = turn["role"] in ("user", "tool")
        index += 1
    return "".join(pieces)


def encode(profile: str, variables: Mapping[str, Any]) -> str:
    """Return the prompt, given a name from `EFFORT_PROFILES` and a Jinja template's variables."""
    turns = list(map(with_parts_joined, variables["messages"]))
    tools = variables["tools"]
    adds_prompt = variables["add_generation_prompt"]
    others = [turn for turn in turns if turn["role"] != "system"]
    check_last(others, adds_prompt)
    if others and turns[-1]["role"] == "system" and not adds_prompt:
        raise RequestError("a prompt cannot end in a system message, as those move to the front")
    thinks = is_thinking(variables)
    effort = _effort_text(profile, variables.get("reasoning_effort"))
    pieces = [
        BOS,
        effort if thinks else "",
        GAP.join(turn["content"] for turn in turns if turn["role"] == "system"),
        TOOLS_HEAD + tool_lines(tools) + TOOLS_TAIL if tools else "",
        dialogue(V4_FORMAT, others, first_thought(others, variables) if thinks else len(turns)),
    ]
    if adds_prompt:
        pieces += [ASSISTANT, OPEN if thinks else CLOSE]
    return "".join(pieces)
