"""Writes the grammar of a whole answer in Lark: its thinking, then its content or its calls.

The grammar allows only text that the same `AnswerFormat`'s reader parses as such.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...config.validation import Invalid
from ...errors import RequestError
from ...generation.schemas import Schema
from ..parsers import harmony
from ..parsers.answer_format import AnswerFormat
from ..parsers.call_formats import ARGUMENTS, NAME, NUMBER, CallFormat, pieces
from ..parsers.elements import ElementFormat
from ..reasoning import CLOSE, OPEN
from ..tools import GRAMMAR_KEY, schema_rule
from .custom_grammar import as_regex
from .element_grammar import ElementGrammar
from .lark import Lark, Pattern


@dataclass(frozen=True, kw_only=True)
class AnswerRules:
    content: str | None = None  # the right side of a rule; None is any text
    arguments: Mapping[str, Schema] = field(default_factory=dict)  # of each tool that may be called
    must_call: bool = False
    one_call: bool = False


def _json_arguments(name: str, schema: Schema) -> str:
    """Match a tool's arguments as JSON, in which a custom tool's grammar becomes a `pattern`."""
    listed = schema.get("properties")
    patterned = {}
    for key, own in listed.items() if isinstance(listed, dict) else ():
        if isinstance(own, dict) and GRAMMAR_KEY in own:
            try:
                patterned[key] = own | {"pattern": f"^(?:{as_regex(own[GRAMMAR_KEY])})$"}
            except Invalid as error:
                raise RequestError(f"tools: {name} {error}") from None
    if patterned:
        schema = schema | {"properties": schema["properties"] | patterned}
    return schema_rule(schema, f"tools: {name}")


def _call_bodies(lark: Lark, layout: str, arguments: Mapping[str, Schema]) -> str:
    bodies = []
    for name, schema in arguments.items():
        slots = {NUMBER: "COUNT", ARGUMENTS: lark.rule(_json_arguments(name, schema))}
        terms = []
        text = ""
        for piece in pieces(layout):
            if piece in slots:
                terms += [lark.lexemes(text), slots[piece]]
                text = ""
            else:
                text += name if piece == NAME else piece
        bodies.append(" ".join([*terms, lark.lexemes(text)]))
    return lark.rule(" | ".join(bodies))


def _after_first_tag(lark: Lark, calls: CallFormat, rules: AnswerRules) -> str:
    if isinstance(calls, ElementFormat):
        return ElementGrammar(lark, calls).after_first_tag(rules.arguments, rules.one_call)
    call = f"{_call_bodies(lark, calls.body, rules.arguments)} {lark.lexemes(calls.close)}"
    terms = [lark.lexemes(calls.open) if calls.section_open else "", call]
    if calls.close and not rules.one_call:
        terms.append(f"({lark.lexemes(calls.separator + calls.open)} {call})*")
    return lark.rule(" ".join([*terms, lark.lexemes(calls.section_close)]))


def _reserved(calls: CallFormat) -> str:
    """Return what a free text may not hold, since it would start a call."""
    return (isinstance(calls, ElementFormat) and calls.mark) or calls.first_tag


def _answer(lark: Lark, calls: CallFormat, rules: AnswerRules, rest: str) -> str:
    """Match what follows the thinking. `rest` matches the calls behind their first tag."""
    if rules.must_call and calls.open_is_optional:
        return rest
    if rules.must_call or rules.content:
        has_lead = isinstance(calls, ElementFormat) and calls.lead  # even after no text
        lead = [Pattern(f"{json.dumps(calls.lead)}?")] if has_lead else []
        tagged = f"{lark.lexemes(*lead, calls.first_tag)} {rest}"
        return f"{lark.rule(rules.content)} | {tagged}" if rules.content else tagged
    kind = "NOT_JSON" if calls.open_is_optional else "TEXT"
    text = lark.text_without(_reserved(calls), text=kind)
    free = f"{lark.lexemes(Pattern(f'{text}?'), calls.first_tag)} {rest} | {text}?"
    return f"{rest} | {free}" if calls.open_is_optional else free


def _tagged(
    lark: Lark, answer_format: AnswerFormat, rules: AnswerRules, in_reasoning: bool | None
) -> tuple[str, list[int]]:
    calls = answer_format.calls if rules.arguments else None
    rest = _after_first_tag(lark, calls, rules) if calls else ""
    answer = lark.rule(_answer(lark, calls, rules, rest) if calls else f"{rules.content}")
    if in_reasoning is False:
        return answer, []
    is_free = rules.content is None and not rules.must_call
    after_thinking = answer if is_free else f"GAP? {answer}"
    close_id = answer_format.markers.ids.get(CLOSE)
    if calls and answer_format.style and answer_format.style.ends_at_calls:
        thought = Pattern(lark.text_without(CLOSE, _reserved(calls)))
        closed = f"{lark.lexemes(thought, CLOSE)} {after_thinking}"
        thoughtful = lark.rule(f"{closed} | {lark.lexemes(thought, calls.first_tag)} {rest}")
    elif in_reasoning and close_id is not None:  # the thinking needs no masks
        return after_thinking, [close_id]
    else:
        thoughtful = f"{lark.text_through(CLOSE)} {after_thinking}"
    return thoughtful if in_reasoning else f"{lark.lexemes(OPEN)} {thoughtful} | {answer}", []


def _harmony(lark: Lark, rules: AnswerRules) -> str:
    def message(channel: str) -> str:
        head = lark.lexemes(f"{harmony.CHANNEL}{channel}{harmony.MESSAGE}")
        next_head = lark.lexemes(f"{harmony.START}assistant")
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
        head = lark.lexemes(f"{harmony.CHANNEL}final{harmony.MESSAGE}")
        endings.append(f"{head} {lark.rule(rules.content or 'TEXT?')}")
    return f"({message('analysis')})? ({' | '.join(endings)})"


def answer_grammar(
    answer_format: AnswerFormat, rules: AnswerRules, in_reasoning: bool | None
) -> tuple[str, list[int]]:
    """Return the grammar, and the token ids after which it starts."""
    lark = Lark(answer_format.markers.ids)
    if answer_format.is_harmony:
        return lark.source(_harmony(lark, rules)), []
    start, start_ids = _tagged(lark, answer_format, rules, in_reasoning)
    return lark.source(start), start_ids
