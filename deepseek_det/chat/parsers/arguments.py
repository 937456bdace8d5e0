"""Splits a tool's schema into one for each argument, for the formats that write no object."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...config.validation import Invalid, shown
from ...generation.schemas import Schema, plain_schema, referred
from .call_formats import is_json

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
MOST_BRANCHES = 64  # of `anyOf` and `$ref` that are searched for an argument's values
_TYPES: dict[str, tuple[type, ...]] = {
    "array": (list,),
    "boolean": (bool,),
    "integer": (int, float),
    "null": (type(None),),
    "number": (int, float),
    "object": (dict,),
    "string": (str,),
}
_PYTHONS_WORDS = {"True": "true", "False": "false", "None": "null"}  # which Qwen's template prints


class Argument(NamedTuple):
    key: str | None  # None for any that the schema does not list
    schema: Schema
    is_required: bool


class Strings(NamedTuple):
    """A set of strings that a schema allows: any of some lengths, or a list of choices."""

    shortest: int = 0
    longest: int | None = None
    choices: list[str] | None = None


class Values(NamedTuple):
    """What an argument may be."""

    strings: list[Strings]  # those that a grammar can enforce without JSON's quotes
    types: set[type]

    @property
    def is_text(self) -> bool:
        return bool(self.strings) and self.types == {str}

    def read(self, text: str) -> str:
        """Return the JSON of an element that does not say whether it holds a string."""
        source = _PYTHONS_WORDS.get(text.strip(), text.strip())
        if is_json(source):
            kind = type(json.loads(source))
            may_be_text = bool(self.strings) if kind is str else str in self.types
            if not may_be_text or (kind is not str and kind in self.types):
                return source
        return json.dumps(text, ensure_ascii=False)


def _own_strings(schema: Schema) -> Strings | None:
    shortest = schema.get("minLength", 0)
    longest = schema.get("maxLength")
    if any(type(bound) is not int or bound < 0 for bound in (shortest, longest or 0)):
        return None
    if longest is not None and (type(longest) is not int or longest < shortest):
        return None
    if not schema.keys() & {"enum", "const"}:
        return Strings(shortest, longest)
    choices = [
        item
        for item in _listed(schema)
        if isinstance(item, str) and item == schema.get("const", item)
        if shortest <= len(item) and (longest is None or len(item) <= longest)
    ]
    return Strings(choices=choices) if choices else None


def _listed(schema: Schema) -> list[Any]:
    listed = schema.get("enum", [schema.get("const")])
    return listed if isinstance(listed, list) else []


def _own_types(schema: Schema) -> set[type]:
    names = schema.get("type", list(_TYPES))
    names = names if isinstance(names, list) else [names]
    types = {kind for name in names for kind in _TYPES.get(str(name), ())}
    return types & set(map(type, _listed(schema))) if schema.keys() & {"enum", "const"} else types


def _branches(schema: Schema, definitions: Schema) -> list[Any] | None:
    """Return the schemas to which this one only points, if it does."""
    keywords = schema.keys() & (_OF_QUOTED_STRINGS | _OF_PLAIN_STRINGS)
    if keywords == {"$ref"}:
        return [referred(schema, definitions)]
    if len(keywords) != 1 or not isinstance(branches := schema[min(keywords)], list):
        return None
    is_choice = keywords == {"anyOf"} or (keywords <= {"allOf", "oneOf"} and len(branches) == 1)
    return branches if is_choice else None


class Parameters:
    """A tool's `parameters`. It raises `Invalid` for what cannot be split."""

    def __init__(self, parameters: Schema) -> None:
        self._schema = plain_schema(parameters)
        self.definitions: Schema = self._schema.pop("$defs", {})
        # pydantic puts a recursive model behind a reference.
        target = referred(self._schema, self.definitions)
        if self._schema.keys() <= {"$ref", "type"} and isinstance(target, dict):
            self._schema = target
        self._listed = self._schema.get("properties", {})
        self._others = self._schema.get("additionalProperties", True)
        if not isinstance(self._listed, dict):
            raise Invalid("has properties that are not an object")

    @property
    def keys(self) -> list[str]:
        return [*self._listed, *self._schema.get("required", ())]

    def arguments(self) -> Iterator[Argument]:
        """Yield the arguments in the order in which they are to be written."""
        if keyword := min(self._schema.keys() & _ACROSS_ARGUMENTS, default=None):
            raise Invalid(f"has {keyword} at its top level")
        names = self._schema.get("required", [])
        if not isinstance(names, list) or not all(isinstance(key, str) for key in names):
            raise Invalid("has a required that is not a list of strings")
        required = dict.fromkeys(names, self._others)
        for key, schema in (self._listed | required | self._listed | {None: self._others}).items():
            if schema is False and key not in required:
                continue
            if schema is not True and not isinstance(schema, dict):
                place = "additionalProperties" if key is None else f"the property {shown(key)}"
                raise Invalid(f"has {shown(json.dumps(schema))} as the schema of {place}")
            yield Argument(key, {} if schema is True else schema, key in required)

    def values_of(self, key: str | None) -> Values:
        values = Values([], set())
        unseen = [self._listed.get(key, self._others)]
        for _ in range(MOST_BRANCHES):
            if not unseen:
                return values
            schema = unseen.pop()
            schema = {} if schema is True else schema
            if not isinstance(schema, dict):
                continue
            if (branches := _branches(schema, self.definitions)) is not None:
                unseen += branches
                continue
            types = _own_types(schema)
            values.types.update(types)
            is_plain = str in types and not schema.keys() & _OF_QUOTED_STRINGS
            if is_plain and (strings := _own_strings(schema)):
                values.strings.append(strings)
        values.types.update(_own_types({}))  # the branches that were not searched may be anything
        return values
