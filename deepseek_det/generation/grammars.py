"""Writes a request's schema, regex or structural tag in llguidance's form, at linear cost.

All that may take longer happens in `engine/grammar_trial.py`.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..config.validation import Invalid, first_refusal, text
from ..errors import RequestError
from ..tokenizer.tokenizer import Tokenizer
from . import limits
from .generation import Grammar
from .protocol import Body, listing, refusal
from .schemas import Schema, plain_schema

# Left unbounded, white space is where a weak model spends all its tokens.
WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,40}"
JSON_OPTIONS = {"whitespace_pattern": WHITE_SPACE}


class _Structure(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    begin: Annotated[str, text(empty=False)]
    content: dict[str, Any] | bool = Field(alias="schema")
    end: Annotated[str, text()]


class _StructuralTag(Body):
    type: Literal["structural_tag"] = "structural_tag"
    structures: Annotated[list[_Structure], listing("structures", 1, limits.STRUCTURES)]
    triggers: Annotated[
        list[Annotated[str, text(empty=False)]], listing("triggers", 1, limits.STRUCTURES)
    ]


def _json(source: str) -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"is not valid JSON: {error}") from None


def json_rule(schema: object) -> str:
    """Return the right side of a Lark rule that matches the schema."""
    return plain_json_rule(plain_schema(schema))


def plain_json_rule(schema: Schema) -> str:
    # A schema's own options could ask for half of it to be enforced.
    return f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}"


def _from_schema(source: str, tokenizer: Tokenizer) -> str:
    return f"start: {json_rule(_json(source))}"


def _from_regex(source: str, tokenizer: Tokenizer) -> str:
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_regex(source)


def _terms(literal: str, tokenizer: Tokenizer) -> list[str]:
    """Write a literal in Lark. An added token is named by its id, so that it is not spelled out."""
    pieces = tokenizer.split_added(literal)
    return [json.dumps(piece) if isinstance(piece, str) else f"<[{piece}]>" for piece in pieces]


def _from_tags(source: str, tokenizer: Tokenizer) -> str:
    """Allow free text, in which a trigger must go on as a structure that begins with it."""
    values = _json(source)
    if not isinstance(values, dict) or "format" in values:
        raise Invalid("must be an object with structures and triggers")
    tag = _StructuralTag.model_validate(values)
    triggers = tuple(tag.triggers)
    if not all(structure.begin.startswith(triggers) for structure in tag.structures):
        raise Invalid("has a structure whose begin starts with no trigger")
    rules = ["TEXT: /(?s:.*)/", "rest: TEXT"]
    choices = []
    for number, structure in enumerate(tag.structures):
        trigger = min(filter(structure.begin.startswith, triggers), key=len)
        first, *others = tokenizer.split_added(trigger)
        if first in tokenizer.special_ids:
            begin = ["TEXT", *_terms(structure.begin, tokenizer)]
        elif tokenizer.special_ids.isdisjoint(others):
            rules.append(f"open_{number}[lazy]: TEXT {json.dumps(trigger)}")
            begin = [f"open_{number}", *_terms(structure.begin[len(trigger) :], tokenizer)]
        else:
            raise Invalid("has a trigger in which a special token follows text")
        rules.append(f"content_{number}: {json_rule(structure.content)}")
        choices.append(" ".join([*begin, f"content_{number}", *_terms(structure.end, tokenizer)]))
    return "\n".join([f"start: ({' | '.join(choices)})* rest", *rules])


_CONVERTERS: dict[str, Callable[[str, Tokenizer], str]] = {
    "json_schema": _from_schema,
    "regex": _from_regex,
    "ebnf": lambda source, tokenizer: source,
    "structural_tag": _from_tags,
}
GRAMMAR_FIELDS = tuple(_CONVERTERS)


@lru_cache(maxsize=16)  # the prompts of a batch mostly share one
def read_grammar(kind: str, source: str, field: str, tokenizer: Tokenizer) -> Grammar:
    """`kind` is one of GRAMMAR_FIELDS, and `field` is its path in the body."""
    try:
        return Grammar(_CONVERTERS[kind](source, tokenizer), field, is_ebnf=kind == "ebnf")
    except Invalid as error:
        raise RequestError(f"{field} {error}") from None
    except ValidationError as error:
        first = first_refusal(error)
        raise refusal(f"{field}.{first.field}", first.rule, first.value) from None
