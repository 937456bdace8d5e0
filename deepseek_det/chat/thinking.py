"""Turns a conversation's reasoning effort and thinking switch into a template's variables."""

from typing import Any

from ..generation.protocol import refusal
from ..tokenizer.template import ChatTemplate
from .conversation import Conversation
from .parsers import harmony
from .parsers.answer_format import AnswerFormat


def thinks_unasked(template: ChatTemplate, answer_format: AnswerFormat) -> bool:
    """Return whether a model counts as thinking if its template has no switch."""
    return answer_format.reads_reasoning or template.reads_effort


def thinking_variables(
    conversation: Conversation, template: ChatTemplate, answer_format: AnswerFormat
) -> dict[str, Any]:
    effort = conversation.effort
    asked: object = effort
    field = conversation.effort_field
    is_on = effort != "none"
    if conversation.thinking is not None:
        asked = "enabled" if conversation.thinking else "disabled"
        if effort is not None and is_on != conversation.thinking:
            raise refusal(field, f"contradicts thinking, which is {asked}", effort)
        field = "thinking"
        is_on = conversation.thinking
    if asked is None:
        return {}
    variables: dict[str, Any] = dict.fromkeys(template.thinking_switches, is_on)
    if not variables and is_on != thinks_unasked(template, answer_format):
        rule = "cannot turn thinking off, since the chat template has no switch for it"
        if is_on:
            rule = "needs a chat template with a switch for thinking, or --reasoning-parser"
        raise refusal(field, rule, asked)
    if is_on and effort is not None and template.reads_effort:
        if answer_format.is_harmony and effort not in harmony.EFFORTS:
            rule = f"must be one of {', '.join(harmony.EFFORTS)} for gpt-oss"
            raise refusal(conversation.effort_field, rule, effort)
        variables["reasoning_effort"] = effort
    for name, value in variables.items():
        if conversation.template_variables.get(name, value) != value:
            raise refusal(field, f"contradicts chat_template_kwargs.{name}", asked)
    return variables
