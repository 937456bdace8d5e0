"""Rewrites a JSON schema into a plain one that allows the same values.

A plain schema has no annotations and no keywords that forbid nothing. Each of its local references
is `#/$defs/N`, and `$defs` holds only what those reach.
"""

from contextlib import suppress
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from ..config.validation import Invalid, shown

Schema = dict[str, Any]

DEFINED = "#/$defs/"
# JSON Schema counts every format as an annotation. These are the ones that llguidance can enforce.
FORMATS = (
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "uri",
    "uuid",
)

_DROPPED = set(
    """$anchor $comment $defs $id $schema $vocabulary contentEncoding contentMediaType contentSchema
    default definitions deprecated description examples id readOnly title writeOnly""".split()  # noqa: SIM905
)
_NAMED_SCHEMAS = {"dependentSchemas", "patternProperties", "properties"}
_INNER_SCHEMAS = set(
    """additionalItems additionalProperties allOf anyOf contains else if items not oneOf prefixItems
    propertyNames then unevaluatedItems unevaluatedProperties""".split()  # noqa: SIM905
)
_ANYTHING: tuple[object, ...] = (True, {})
# With these values, a keyword forbids nothing.
_TRIVIAL: dict[str, tuple[object, ...]] = {
    "additionalItems": _ANYTHING,
    "allOf": ([],),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "else": _ANYTHING,
    "minProperties": (0,),
    "not": (False,),
    "patternProperties": ({},),
    "propertyNames": (*_ANYTHING, {"type": "string"}),
    "then": _ANYTHING,
    "unevaluatedItems": _ANYTHING,
    "unevaluatedProperties": _ANYTHING,
    "uniqueItems": (False,),
}
# A keyword has no effect without one of these beside it.
_PARTNERS = {
    "else": {"if"},
    "if": {"else", "then"},
    "maxContains": {"contains"},
    "minContains": {"contains"},
    "then": {"if"},
}
_MALFORMED = (AttributeError, TypeError, ValueError)  # from `referencing`, which trusts its input


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._dialect = specification_with(str(root.get("$schema")), default=DRAFT202012)
        self._names: dict[int, str] = {}  # by the identity of what is referred to
        self._unwritten: list[tuple[str, Any]] = []
        registry = Registry[Any]().with_resource("", self._dialect.create_resource(root))
        with suppress(*_MALFORMED):
            registry = registry.crawl()
        self._root = root
        self._resolver = registry.resolver()

    def _reference(self, reference: object, resolver: Any) -> str:
        try:
            resolved = resolver.lookup(reference)
        except (Unresolvable, *_MALFORMED):
            raise Invalid(f"has a $ref that leads to no part of it, {shown(reference)}") from None
        if id(resolved.contents) not in self._names:
            name = str(len(self._names))
            self._names[id(resolved.contents)] = name
            self._unwritten.append((name, resolved))
        return DEFINED + self._names[id(resolved.contents)]

    def _inner(self, schema: object, resolver: Any) -> object:
        if isinstance(schema, list):
            return [self._inner(item, resolver) for item in schema]
        if not isinstance(schema, dict):
            return schema
        plain = self._plain(schema, self._entered(schema, resolver))
        return False if plain.get("not") in _ANYTHING else plain

    def _entered(self, schema: Schema, resolver: Any) -> Any:
        if isinstance(schema.get("$id"), str):
            with suppress(*_MALFORMED):
                return resolver.in_subresource(self._dialect.create_resource(schema))
        return resolver

    def _plain(self, schema: Schema, resolver: Any) -> Schema:
        plain = {}
        for keyword, value in schema.items():
            if keyword in _DROPPED or (keyword == "format" and value not in FORMATS):
                continue
            if keyword == "$ref":
                value = self._reference(value, resolver)
            elif keyword in _INNER_SCHEMAS:
                value = self._inner(value, resolver)
            elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                value = {name: self._inner(item, resolver) for name, item in value.items()}
            if value not in _TRIVIAL.get(keyword, ()):
                plain[keyword] = value
        lonely = [key for key, partners in _PARTNERS.items() if not partners & plain.keys()]
        return {keyword: value for keyword, value in plain.items() if keyword not in lonely}

    def rewritten(self) -> Schema:
        plain = self._plain(self._root, self._entered(self._root, self._resolver))
        definitions = {}
        while self._unwritten:
            name, resolved = self._unwritten.pop()
            target = resolved.contents
            is_object = isinstance(target, dict)
            definitions[name] = self._plain(target, resolved.resolver) if is_object else target
        return plain | {"$defs": definitions} if definitions else plain


def plain_schema(schema: object) -> Schema:
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise Invalid("must be a JSON schema: an object, or true")
    try:
        return _Rewriter(schema).rewritten()
    except RecursionError:
        raise Invalid("is nested too deep") from None


def referred(part: Schema, definitions: Schema) -> Any:
    """Return the definition to which a part of a plain schema refers, or None."""
    return definitions.get(str(part.get("$ref")).removeprefix(DEFINED))


def standing_alone(part: Schema, definitions: Schema) -> Schema:
    """Return a part of a plain schema, with the definitions that it reaches."""
    reached: Schema = {}
    unseen: list[object] = [part]
    while unseen:
        item = unseen.pop()
        if isinstance(item, list):
            unseen += item
        elif isinstance(item, dict):
            unseen += item.values()
            name = item["$ref"].removeprefix(DEFINED) if isinstance(item.get("$ref"), str) else ""
            if name in definitions and name not in reached:
                reached[name] = definitions[name]
                unseen.append(definitions[name])
    return part | {"$defs": reached} if reached else part
