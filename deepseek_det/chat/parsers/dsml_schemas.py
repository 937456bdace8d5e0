"""Splits a tool's schema into one for each argument, since DSML writes no object around them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from ...config.validation import Invalid, shown
from .dsml import MARK

DEFINITIONS = ("$defs", "definitions")
_COMBINING = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if"}
_ACROSS_ARGUMENTS = _COMBINING | {
    "const",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "enum",
    "maxProperties",
    "minProperties",
    "patternProperties",
    "propertyNames",
    "unevaluatedProperties",
}
# llguidance enforces these only between JSON's quotes.
_OF_QUOTED_STRINGS = _COMBINING | {"format", "pattern"}
_OF_PLAIN_STRINGS = {"const", "enum", "maxLength", "minLength", "type"}
MOST_BRANCHES = 64  # of `anyOf` and `$ref` that are searched for an argument's plain strings


class Argument(NamedTuple):
    key: str | None  # None for any that the schema does not list
    schema: dict[str, Any]
    is_required: bool


class Strings(NamedTuple):
    """A set of strings that a schema allows: any of some lengths, or a list of choices."""

    shortest: int = 0
    longest: int | None = None
    choices: list[str] | None = None


def _references(value: object) -> Iterator[str]:
    unseen = [value]
    while unseen:
        item = unseen.pop()
        if isinstance(item, list):
            unseen += item
        elif isinstance(item, dict):
            unseen += item.values()
            if isinstance(item.get("$ref"), str):
                yield item["$ref"]


def _check(parameters: dict[str, Any]) -> None:
    if keyword := min(parameters.keys() & _ACROSS_ARGUMENTS, default=None):
        raise Invalid(f"have {keyword} at their top level")
    for reference in _references(parameters):
        if not reference.startswith(tuple(f"#/{name}/" for name in DEFINITIONS)):
            raise Invalid(f"have a $ref outside $defs and definitions, {shown(reference)}")
    if not isinstance(parameters.get("properties", {}), dict):
        raise Invalid("have properties that are not an object")
    required = parameters.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise Invalid("have a required that is not a list of strings")


def arguments_of(parameters: dict[str, Any]) -> Iterator[Argument]:
    """Yield a tool's arguments in the order in which they are to be written."""
    _check(parameters)
    others = parameters.get("additionalProperties", True)
    required = dict.fromkeys(parameters.get("required", []), others)
    listed = parameters.get("properties", {})
    definitions = {name: parameters[name] for name in DEFINITIONS if name in parameters}
    for key, schema in (listed | required | listed | {None: others}).items():
        place = "additionalProperties" if key is None else f"the property {shown(key)}"
        if schema is False and key not in required:
            continue
        if schema is not True and not isinstance(schema, dict):
            raise Invalid(f"have {shown(json.dumps(schema))} as the schema of {place}")
        if key is not None and ('"' in key or MARK in key):
            raise Invalid(f"have a quotation mark or {MARK} in the name of {place}")
        own = {} if schema is True else schema
        yield Argument(key, own | definitions if any(_references(own)) else own, key in required)


def _own_strings(schema: dict[str, Any]) -> Strings | None:
    kinds = schema.get("type", "string")
    if "string" not in (kinds if isinstance(kinds, list) else [kinds]):
        return None
    shortest = schema.get("minLength", 0)
    longest = schema.get("maxLength")
    if any(type(bound) is not int or bound < 0 for bound in (shortest, longest or 0)):
        return None
    if longest is not None and (type(longest) is not int or longest < shortest):
        return None
    if not schema.keys() & {"enum", "const"}:
        return Strings(shortest, longest)
    listed = schema.get("enum", [schema.get("const")])
    choices = [
        item
        for item in (listed if isinstance(listed, list) else [])
        if isinstance(item, str) and MARK not in item and item == schema.get("const", item)
        if shortest <= len(item) and (longest is None or len(item) <= longest)
    ]
    return Strings(choices=choices) if choices else None


def plain_strings(root: dict[str, Any]) -> list[Strings]:
    """Return the strings of a schema that a grammar can enforce without JSON's quotes."""
    found = []
    resolver = Registry[Any]().resolver_with_root(Resource.opaque(root))
    unseen: list[object] = [root]
    for _ in range(MOST_BRANCHES):
        schema = unseen.pop() if unseen else None
        if not isinstance(schema, dict):
            continue
        keywords = schema.keys() & (_OF_QUOTED_STRINGS | _OF_PLAIN_STRINGS)
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            unseen += schema["anyOf"]
        elif keywords == {"$ref"}:
            with suppress(Unresolvable, ValueError, TypeError):  # llguidance will name the fault
                unseen.append(resolver.lookup(str(schema["$ref"])).contents)
        elif keywords <= _OF_PLAIN_STRINGS and (strings := _own_strings(schema)):
            found.append(strings)
    return found
