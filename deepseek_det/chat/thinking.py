"""From `reasoning_effort` and `thinking` to the variables that a template reads."""

from typing import Any

from ..generation.protocol import FieldNames
from ..tokenizer.template import ChatTemplate
from .conversation import Conversation
from .parsers import harmony
from .parsers.notation import Notation


def thinking_variables(
    body: Conversation, template: ChatTemplate, notation: Notation, names: FieldNames
) -> dict[str, Any]:
    effort = body.reasoning_effort
    asked: object = effort
    field = "reasoning_effort"
    is_on = effort != "none"
    if body.thinking is not None:
        if effort is not None and is_on != (body.thinking.type == "enabled"):
            raise names.refuse(
                field, f"contradicts thinking, which is {body.thinking.type}", effort
            )
        asked = body.thinking.type
        field = "thinking"
        is_on = asked == "enabled"
    if asked is None:
        return {}
    variables: dict[str, Any] = dict.fromkeys(template.thinking_switches, is_on)
    thinks = notation.reads_reasoning or template.reads_effort
    if not variables and is_on != thinks:
        rule = "cannot turn thinking off, since the chat template has no switch for it"
        if is_on:
            rule = "needs a chat template with a switch for thinking, or --reasoning-parser"
        raise names.refuse(field, rule, asked)
    if is_on and effort is not None and template.reads_effort:
        if notation.is_harmony and effort not in harmony.EFFORTS:
            rule = f"must be one of {', '.join(harmony.EFFORTS)} for gpt-oss"
            raise names.refuse("reasoning_effort", rule, effort)
        variables["reasoning_effort"] = effort
    for name, value in variables.items():
        if body.chat_template_kwargs.get(name, value) != value:
            raise names.refuse(field, f"contradicts chat_template_kwargs.{name}", asked)
    return variables
