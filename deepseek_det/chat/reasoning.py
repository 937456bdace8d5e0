"""How each model family marks its reasoning."""

from typing import Literal, NamedTuple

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
    "deepseek-v4": ThinkStyle(ends_at_calls=True),
    "deepseek-v41": ThinkStyle(ends_at_calls=True),
    "glm45": ThinkStyle(ends_at_calls=True),
    "kimi_k2": ThinkStyle(ends_at_calls=True),
    "qwen3": ThinkStyle(),
    "qwen3-thinking": ThinkStyle(always_thinks=True),
}
