"""Writes the grammar of a whole answer in Lark: its thinking, then its content or its calls.

The grammar allows only text that the same `AnswerFormat`'s reader parses as such.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...generation.grammars import json_rule
from ..reasoning import CLOSE, OPEN
from ..tools import Schema
from . import dsml, harmony
from .answer_format import AnswerFormat
from .call_formats import ARGUMENTS, NAME, NUMBER, CallFormat, pieces
from .dsml_grammar import DsmlGrammar
from .lark import Lark


@dataclass(frozen=True, kw_only=True)
class AnswerRules:
    content: str | None = None  # the right side of a rule; None is any text
    arguments: Mapping[str, Schema] = field(default_factory=dict)  # of each tool that may be called
    must_call: bool = False
    one_call: bool = False


def _call_bodies(lark: Lark, layout: str, arguments: Mapping[str, Schema]) -> str:
    bodies = []
    for name, schema in arguments.items():
        slots = {NUMBER: "COUNT", ARGUMENTS: lark.rule(json_rule(schema))}
        terms = []
        text = ""
        for piece in pieces(layout):
            if piece in slots:
                terms += [lark.literal(text, name), slots[piece]]
                text = ""
            else:
                text += piece
        bodies.append(" ".join([*terms, lark.literal(text, name)]))
    return lark.rule(" | ".join(bodies))


def _after_first_tag(lark: Lark, calls: CallFormat, rules: AnswerRules) -> str:
    call = f"{_call_bodies(lark, calls.body, rules.arguments)} {lark.literal(calls.close)}"
    terms = [lark.literal(calls.open) if calls.section_open else "", call]
    if calls.close and not rules.one_call:
        terms.append(f"({lark.literal(calls.separator + calls.open)} {call})*")
    return lark.rule(" ".join([*terms, lark.literal(calls.section_close)]))


def _dsml_answer(
    lark: Lark, answer_format: dsml.DsmlFormat, content: str | None, rules: AnswerRules
) -> str:
    grammar = DsmlGrammar(lark, answer_format)
    rest = grammar.after_opening(rules.arguments, rules.one_call)
    if content or rules.must_call:
        calls = f"{grammar.opening(after_text=False)} {rest}"
        return calls if rules.must_call else f"{content} | {calls}"
    return f"{grammar.opening(after_text=True)} {rest} | {grammar.text}?"


def _tagged_answer(lark: Lark, calls: CallFormat | None, rules: AnswerRules) -> str:
    content = rules.content and lark.rule(rules.content)
    if calls is None or not rules.arguments:
        return f"{content}"
    if isinstance(calls, dsml.DsmlFormat):
        return _dsml_answer(lark, calls, content, rules)
    rest = _after_first_tag(lark, calls, rules)
    tagged = f"{lark.literal(calls.first_tag)} {rest}"
    if rules.must_call:
        return rest if calls.open_is_optional else tagged
    if content:
        return f"{content} | {tagged}"
    if calls.open_is_optional:
        after_text = lark.text_through(calls.first_tag, "NOT_JSON")
        return f"{rest} | {after_text} {rest} | NOT_JSON?"
    return f"{lark.text_through(calls.first_tag)} {rest} | TEXT?"


def _tagged(
    lark: Lark, answer_format: AnswerFormat, rules: AnswerRules, in_reasoning: bool | None
) -> str:
    answer = lark.rule(_tagged_answer(lark, answer_format.calls, rules))
    if in_reasoning is False:
        return answer
    is_free = rules.content is None and not rules.must_call
    after_thinking = answer if is_free else f"GAP? {answer}"
    if _start_ids(answer_format, in_reasoning):
        return after_thinking
    thoughtful = f"{lark.text_through(CLOSE)} {after_thinking}"
    return thoughtful if in_reasoning else f"{lark.literal(OPEN)} {thoughtful} | {answer}"


def _start_ids(answer_format: AnswerFormat, in_reasoning: bool | None) -> list[int]:
    """Return the token after which the grammar starts, if thinking must come and ends with one."""
    token = answer_format.markers.ids.get(CLOSE)
    return [token] if in_reasoning and token is not None else []


def _harmony(lark: Lark, rules: AnswerRules) -> str:
    def message(channel: str) -> str:
        head = lark.literal(f"{harmony.CHANNEL}{channel}{harmony.MESSAGE}")
        next_head = lark.literal(f"{harmony.START}assistant")
        return f"{head} {lark.text_through(harmony.END)} {next_head}"

    endings = []
    if rules.arguments:
        # A stop token follows, as after a final message.
        layout = (
            f"{harmony.CHANNEL}commentary{harmony.RECIPIENT}{harmony.NAMESPACE}{NAME} "
            f"{harmony.CONSTRAIN}json{harmony.MESSAGE}{ARGUMENTS}"
        )
        call = _call_bodies(lark, layout, rules.arguments)
        has_preamble = rules.content is None and not rules.must_call
        endings.append(f"({message('commentary')})? {call}" if has_preamble else call)
    if not rules.must_call:
        head = lark.literal(f"{harmony.CHANNEL}final{harmony.MESSAGE}")
        endings.append(f"{head} {lark.rule(rules.content or 'TEXT?')}")
    return f"({message('analysis')})? ({' | '.join(endings)})"


def answer_grammar(
    answer_format: AnswerFormat, rules: AnswerRules, in_reasoning: bool | None
) -> tuple[str, list[int]]:
    """Return the grammar, and the token ids after which it starts."""
    lark = Lark(answer_format.markers.ids)
    if answer_format.is_harmony:
        return lark.source(_harmony(lark, rules)), []
    start = _tagged(lark, answer_format, rules, in_reasoning)
    return lark.source(start), _start_ids(answer_format, in_reasoning)
