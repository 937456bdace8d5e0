"""DeepSeek-V4.1's chat format, for a checkpoint that comes without its Jinja template."""

from collections.abc import Mapping
from typing import Any

from ...config.validation import shown
from ...errors import RequestError
from ..parsers.elements import MARK, V41_FORMAT
from ..reasoning import CLOSE, OPEN
from . import deepseek_v4
from .deepseek_turns import ASSISTANT, BOS, check_last, is_thinking, tool_lines

ARCHITECTURE = "DeepseekV41ForCausalLM"

# The model was trained on these very characters.
TOOLS_HEAD = deepseek_v4.TOOLS_HEAD.replace("tool_calls", "calls").replace(MARK, f"{MARK} ")
EFFORT_LINE = (
    "Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
)
BUDGETS = {"minimal": 50, "low": 50, "medium": 75, "high": 75, "xhigh": 75, "max": 100}


def _budget(effort: object) -> int:
    budget = BUDGETS.get(effort) if isinstance(effort, str) else effort
    if type(budget) is not int or not 1 <= budget <= 100:
        raise RequestError(
            f"chat_template_kwargs.reasoning_effort must be one of {', '.join(BUDGETS)}, "
            f"or an integer from 1 to 100; got {shown(effort)}"
        )
    return budget


def encode(variables: Mapping[str, Any]) -> str:
    """Return the prompt, given the variables that a Jinja template would get."""
    turns = list(map(deepseek_v4.with_parts_joined, variables["messages"]))
    tools = variables["tools"]
    adds_prompt = variables["add_generation_prompt"]
    check_last(turns, adds_prompt)
    thinks = is_thinking(variables, by_default=True)
    effort = variables.get("reasoning_effort")
    budget = _budget("high" if effort is None else effort)
    has_system = turns[0]["role"] == "system"
    others = turns[has_system:]
    thinks_from = deepseek_v4.first_thought(others, variables) if thinks else len(turns)
    pieces = [
        BOS,
        deepseek_v4.SYSTEM if thinks or has_system or tools else "",
        EFFORT_LINE.format(budget) if thinks else "",
        turns[0]["content"] if has_system else "",
        TOOLS_HEAD + tool_lines(tools) + deepseek_v4.TOOLS_TAIL if tools else "",
        deepseek_v4.dialogue(V41_FORMAT, others, thinks_from),
    ]
    if adds_prompt:
        pieces += [ASSISTANT, OPEN if thinks else CLOSE]
    return "".join(pieces)
