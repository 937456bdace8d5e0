"""Schemas as libraries write them, with every parser."""

import json
import random
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from deepseek_det import RequestError
from deepseek_det.chat.parsers.call_formats import ParsedCall
from deepseek_det.generation.schemas import plain_schema

from .test_tool_calls import LISTING, WRITTEN, function, matcher_of

PARSERS = sorted(WRITTEN)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    photo: Path = pydantic.Field(description="Where it is", examples=["a.png"], deprecated=True)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    secret: pydantic.SecretStr
    data: pydantic.Json[int]


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    rooms: dict[str, int]
    next_door: "Home | None" = None


HOME = {"pet": {"kind": "cat", "photo": "a"}, "rooms": {"a": 1}}
WORDY = {"type": "object", "properties": {"a": {"type": "integer"}}, "description": "a" * 200}
# Each has a schema, arguments that fit it, and arguments that do not.
CASES = {
    "pydantic": (Home.model_json_schema(), HOME | {"next_door": HOME}, HOME | {"next_door": {}}),
    "trivial": (
        {
            "propertyNames": {"type": "string"},
            "properties": {
                "a": {"type": "array", "uniqueItems": False, "minContains": 1},
                "b": {"anyOf": [{"not": {}}, {"type": "null"}], "if": {"const": 1}},
            },
        },
        {"a": [1, 1], "b": None},
        {"b": 1},
    ),
    "local references": (
        {
            "$id": "urn:tool",
            "properties": {
                "a/b": {"$anchor": "count", "type": "integer"},
                "sibling": {"$ref": "#/properties/a~1b"},
                "anchored": {"$ref": "urn:tool#count"},
                "whole": {"$ref": "#"},
            },
        },
        {"sibling": 1, "anchored": 2, "whole": {"sibling": 3}},
        {"whole": {"anchored": []}},
    ),
    "forty references": (
        {
            "$defs": {f"type{number}": WORDY for number in range(40)},
            "properties": {f"k{number}": {"$ref": f"#/$defs/type{number}"} for number in range(40)},
        },
        {"k39": {"a": 1}},
        {"k39": {"a": []}},
    ),
}


def check_enforced(route, parser, schema):
    """Compile the grammar of a call. The template leaves the schema out, so that any fits."""
    template = LISTING.replace("tools | tojson", "tools | map(attribute='function.name') | list")
    chat = route("special", template, tool_call_parser=parser)
    request = chat.request(tools=function(parameters=schema), tool_choice="required")
    matcher = matcher_of(chat, request.params)
    matcher.compute_bitmask()
    assert not (matcher.get_error() or matcher.get_grammar_warnings()), schema
    return chat, matcher


def allows(chat, start, arguments):
    calls = chat.chat.answer_format.calls
    text = json.dumps(arguments, ensure_ascii=False)
    written = f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{text}"
    written = calls.write([ParsedCall("f", text, 0)]) if calls else written
    matcher = start.deep_copy()
    return matcher.consume_tokens(chat.ids(written)) and matcher.is_accepting()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("parser", PARSERS)
def test_a_schema_is_enforced(route, parser, case):
    schema, right, wrong = CASES[case]
    enforced = check_enforced(route, parser, schema)
    assert allows(*enforced, right) and not allows(*enforced, wrong)


EDITS = r"""
// An edit of files, with the constructs of Codex's grammars.
start: "== Edit" LF change+ "== Done" LF?
?change: "new " PATH LF ("+" /(.*)/ LF)+ -> added
    | "drop "i PATH [" " "0".."9"{1,2}] LF
PATH: /[^\s]+\/[a-z]+/
%import common.LF
"""
# Each has a syntax, a definition, an input that fits it, and one that does not.
GRAMMARS = {
    "regex": ("regex", r"(a/b\n)+end", "a/b\na/b\nend", "a/c\nend"),
    "lark": (
        "lark",
        EDITS,
        '== Edit\nnew a/b\n+"é"\t\\\n+\nDROP c/d 12\n== Done\n',
        "== Edit\nnew a/b\n== Done",
    ),
    "open end": ("lark", 'start: "//" CODE\nCODE: /[\\s\\S]+/', "// a\n<b>", "a"),
}
NESTED = 'start: "(" start* ")"'


def custom(syntax, definition):
    text = {"type": "string", "x-grammar": {"syntax": syntax, "definition": definition}}
    return {"properties": {"input": text}}


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize("case", GRAMMARS)
def test_a_custom_tools_grammar_holds_its_input(route, parser, case):
    syntax, definition, right, wrong = GRAMMARS[case]
    enforced = check_enforced(route, parser, custom(syntax, definition))
    assert allows(*enforced, {"input": right}) and not allows(*enforced, {"input": wrong})


def test_a_recursive_grammar_holds_an_element(route):
    enforced = check_enforced(route, "deepseekv41", custom("lark", NESTED))
    assert allows(*enforced, {"input": "(()())"}) and not allows(*enforced, {"input": "(()"})


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        (NESTED, "the recursive rule 'start'"),
        ('start: "a"+\n%ignore " "', "%ignore"),
        ("start: a", "the undefined rule 'a'"),
        ("start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(3000)), "long a chain"),
        ("".join(f"a{n + 1}: a{n} a{n}\n" for n in range(60)) + 'a0: "a"\nstart: a60', "many uses"),
    ],
    ids=range(5),
)
def test_a_grammar_that_cannot_hold_within_json_is_refused_by_name(route, definition, cause):
    with pytest.raises(RequestError, match=f"tools: f has a Lark grammar with .*{cause}"):
        check_enforced(route, "qwen", custom("lark", definition))


@pytest.mark.parametrize("case", CASES)
def test_a_plain_schema_allows_the_same_values(case):
    schema, *values = CASES[case]
    draws = random.Random(case)
    members = [member for value in values for member in value.items()]
    for _ in range(30):
        value = {key: draws.choice([own, own, 1, "a"]) for key, own in draws.sample(members, 2)}
        original, plain = map(jsonschema.Draft202012Validator, (schema, plain_schema(schema)))
        assert original.is_valid(value) == plain.is_valid(value)


def test_a_property_or_a_constant_may_look_like_a_keyword():
    schema = {"properties": {"title": {"const": {"title": "a", "$ref": "b"}}, "$ref": True}}
    assert plain_schema(schema | {"title": "gone"}) == schema
