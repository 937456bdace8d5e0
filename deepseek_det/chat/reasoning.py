"""How each family thinks, and the fields that ask for it."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator

from ..generation.protocol import Body

OPEN = "<think>"
CLOSE = "</think>"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ThinkStyle(NamedTuple):
    always_thinks: bool = False  # so the model may leave the opening tag out
    ends_at_calls: bool = False  # so it may leave the closing tag out before them


# gpt-oss has a channel instead of tags; see parsers/harmony.py.
THINK_STYLES = {
    "deepseek-r1": ThinkStyle(always_thinks=True),
    "deepseek-v3": ThinkStyle(),
    "deepseek-v4": ThinkStyle(),
    "kimi_k2": ThinkStyle(ends_at_calls=True),
    "qwen3": ThinkStyle(),
    "qwen3-thinking": ThinkStyle(always_thinks=True),
}


class _Thinking(Body):
    type: Literal["enabled", "disabled"]


def _as_object(value: object) -> object:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


Thinking = Annotated[
    _Thinking, BeforeValidator(_as_object, json_schema_input_type=bool | _Thinking)
]
