"""From a request's schema, regex, grammar or tags to llguidance's form. The core compiles that.

A route that parses its own requests awaits `Client.check_grammars` before it starts a stream.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from ..config.validation import Invalid, text
from ..errors import RequestError
from ..tokenizer.tokenizer import Tokenizer
from .protocol import Body, FieldNames, GenerateSampling

# Left unbounded, white space is where a weak model spends all its tokens.
WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,40}"
JSON_OPTIONS = {"whitespace_pattern": WHITE_SPACE}


class Grammar(NamedTuple):
    source: str
    field: str  # that gave it, in the user's words


class _Structure(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    begin: Annotated[str, text(empty=False)]
    content: dict[str, Any] | bool = Field(alias="schema")
    end: Annotated[str, text()]


class _StructuralTag(Body):
    type: Literal["structural_tag"] = "structural_tag"
    structures: Annotated[list[_Structure], Field(min_length=1)]
    triggers: Annotated[list[Annotated[str, text(empty=False)]], Field(min_length=1)]


def _json(source: str) -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"is not valid JSON: {error}") from None


def json_rule(schema: object) -> str:
    """What matches the schema, for the right side of a rule in Lark."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise Invalid("must be a JSON schema: an object, or true")
    # A schema's own options could ask for half of it to be enforced.
    return f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}"


def _from_schema(source: str, tokenizer: Tokenizer) -> str:
    return f"start: {json_rule(_json(source))}"


def _from_regex(source: str, tokenizer: Tokenizer) -> str:
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_regex(source)


def _from_ebnf(source: str, tokenizer: Tokenizer) -> str:
    from llguidance import grammar_from

    try:
        return grammar_from("ebnf", source)
    except ValueError as error:
        raise Invalid(f"is not valid GBNF: {str(error)[:300]}") from None


def _terms(literal: str, tokenizer: Tokenizer) -> list[str]:
    """Text never matches an added token, so each is named by its id."""
    pieces = tokenizer.split_added(literal)
    return [json.dumps(piece) if isinstance(piece, str) else f"<[{piece}]>" for piece in pieces]


def _from_tags(source: str, tokenizer: Tokenizer) -> str:
    """Free text, in which a trigger must go on as one of the structures that begin with it."""
    values = _json(source)
    if not isinstance(values, dict) or "format" in values:
        raise Invalid("must be an object with structures and triggers")
    tag = _StructuralTag.read(values, FieldNames("structural_tag."))
    triggers = tuple(tag.triggers)
    if not all(structure.begin.startswith(triggers) for structure in tag.structures):
        raise Invalid("has a structure whose begin starts with no trigger")
    rules = ["TEXT: /(?s:.*)/", "rest: TEXT"]
    choices = []
    for number, structure in enumerate(tag.structures):
        trigger = min(filter(structure.begin.startswith, triggers), key=len)
        opening = _terms(trigger, tokenizer)
        if opening[0].startswith("<["):
            begin = ["TEXT", *_terms(structure.begin, tokenizer)]
        elif len(opening) == 1:
            rules.append(f"open_{number}[lazy]: TEXT {opening[0]}")
            begin = [f"open_{number}", *_terms(structure.begin[len(trigger) :], tokenizer)]
        else:
            raise Invalid("has a trigger in which an added token follows text")
        rules.append(f"content_{number}: {json_rule(structure.content)}")
        choices.append(" ".join([*begin, f"content_{number}", *_terms(structure.end, tokenizer)]))
    return "\n".join([f"start: ({' | '.join(choices)})* rest", *rules])


_CONVERTERS: dict[str, Callable[[str, Tokenizer], str]] = {
    "json_schema": _from_schema,
    "regex": _from_regex,
    "ebnf": _from_ebnf,
    "structural_tag": _from_tags,
}


@lru_cache(maxsize=16)  # the prompts of a batch mostly share one
def _converted(kind: str, source: str, tokenizer: Tokenizer) -> str:
    return _CONVERTERS[kind](source, tokenizer)


def read_grammar(
    sampling: GenerateSampling, tokenizer: Tokenizer | None, names: FieldNames
) -> Grammar:
    """Empty if the request has none."""
    given = {kind: source for kind in _CONVERTERS if (source := getattr(sampling, kind))}
    if not given:
        return Grammar("", "")
    fields = [names.of(f"sampling_params.{kind}") for kind in given]
    if len(given) > 1:
        raise RequestError(f"give only one of {' and '.join(fields)}")
    if tokenizer is None:
        raise RequestError(f"{fields[0]} needs a tokenizer, and --skip-tokenizer-init is set")
    if sampling.min_new_tokens:
        rule = f"cannot go with {fields[0]}, which decides where the answer may end"
        raise names.refuse("sampling_params.min_new_tokens", rule, sampling.min_new_tokens)
    ((kind, source),) = given.items()
    try:
        return Grammar(_converted(kind, source, tokenizer), fields[0])
    except Invalid as error:
        raise RequestError(f"{fields[0]} {error}") from None
