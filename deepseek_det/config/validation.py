"""Field types for the pydantic models of flags, configs, requests and transcripts.

Each type carries its rule in words. A reader puts the rule and the field's name into one line.
"""

import re
import reprlib
from collections.abc import Mapping
from numbers import Integral
from types import NoneType
from typing import Annotated, Any, ClassVar, NamedTuple, Union, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    GetPydanticSchema,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

Location = tuple[str | int, ...]

_TAG = "type="  # marks a member of `one_of_types` in an error's location

# These word pydantic's errors for plain types, which have no rule of their own.
_RULES = {
    "bool_type": "must be true or false",
    "int_type": "must be an integer",
    "float_type": "must be a number that a float can hold",
    "string_type": "must be a string",
    "list_type": "must be a list",
    "dict_type": "must be an object",
    "model_type": "must be an object",
}


class Invalid(ValueError):
    """A validator's error. `inner` leads from its value to the part that breaks the rule."""

    def __init__(self, rule: str, *inner: str | int) -> None:
        super().__init__(rule)
        self.inner = inner


class Refusal(NamedTuple):
    location: Location
    rule: str
    value: Any

    @property
    def field(self) -> str:
        """The location as a path, such as `messages[0].role`."""
        return "".join(map(_path_part, self.location)).removeprefix(".")


def _path_part(part: object) -> str:
    if isinstance(part, int):
        return f"[{part}]"
    is_plain = isinstance(part, str) and re.fullmatch(r"\w{1,64}", part, re.ASCII)
    return f".{part if is_plain else shown(part)}"


def first_refusal(error: ValidationError) -> Refusal:
    details = error.errors(include_url=False)[0]
    context = details.get("ctx", {})
    location = tuple(part for part in details["loc"] if not str(part).startswith(_TAG))
    value = details["input"]
    if isinstance(cause := context.get("error"), Invalid):
        for part in cause.inner:
            value = value[part]
        return Refusal((*location, *cause.inner), str(cause), value)
    if details["type"] == "literal_error":
        choices = re.findall("'(.*?)'", context["expected"])
        return Refusal(location, f"must be one of {', '.join(choices)}", value)
    return Refusal(location, _RULES.get(details["type"], details["msg"]), value)


def shown(value: object) -> str:
    """Quote whatever a user sent, briefly, on one line and in ASCII."""
    try:
        return reprlib.repr(value).encode("ascii", "backslashreplace").decode()[:200]
    except ValueError:  # an integer with more digits than Python prints
        return "a huge number"


def _annotation(schema: CoreSchema) -> GetPydanticSchema:
    def for_field(source: Any, _: object) -> CoreSchema:
        return core_schema.nullable_schema(schema) if NoneType in get_args(source) else schema

    return GetPydanticSchema(for_field)


def _worded(rule: str, schema: CoreSchema) -> GetPydanticSchema:
    return _annotation(core_schema.custom_error_schema(schema, "rule", custom_error_message=rule))


def as_int(value: object) -> object:
    """Turn a NumPy integer into Python's, and leave any other value as it is."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


def _whole(value: object) -> object:
    # A larger float has lost digits.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole and isinstance(value, float) else as_int(value)


def integer(least: int, most: int | None = None, exact: bool = False) -> GetPydanticSchema:
    """Take an integer within the bounds. Unless `exact`, 8.0 and NumPy's 8 count as 8."""
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    schema: CoreSchema = core_schema.int_schema(strict=True, ge=least, le=most)
    if not exact:
        schema = core_schema.no_info_before_validator_function(_whole, schema)
    return _worded(f"must be an integer {bounds}", schema)


def number(least: float, most: float | None = None, above: bool = False) -> GetPydanticSchema:
    """Take a finite number within the bounds. With `above`, `least` itself is refused."""
    bounds = f"above {least:g}" if above else f"of at least {least:g}"
    if most is not None:
        bounds += f" and at most {most:g}"
    schema = core_schema.float_schema(
        strict=True,
        allow_inf_nan=False,
        gt=least if above else None,
        ge=None if above else least,
        le=most,
    )
    return _worded(f"must be a number {bounds}", schema)


def check_text(value: object, longest: int | None = None, empty: bool = True) -> str:
    if not isinstance(value, str):
        raise Invalid("must be a string")
    if not (value or empty):
        raise Invalid("is empty")
    if longest is not None and len(value) > longest:
        raise Invalid(f"may have at most {longest} characters")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise Invalid(f"has a lone surrogate at character {error.start}") from None
    return value


def text(longest: int | None = None, empty: bool = True) -> GetPydanticSchema:
    """Take a string that UTF-8 can hold."""
    described = core_schema.str_schema(min_length=None if empty else 1, max_length=longest)
    schema = core_schema.no_info_plain_validator_function(
        lambda value: check_text(value, longest, empty),
        json_schema_input_schema=described,
    )
    return _annotation(schema)


def one_of_types(**kinds: type[BaseModel]) -> Any:
    """Return the union of these models, chosen by an object's `type`. The first is the default."""

    def tag(value: object) -> str:
        kind = value.get("type") if isinstance(value, Mapping) else None
        return f"{_TAG}{kind or next(iter(kinds))}"

    members = tuple(Annotated[model, Tag(_TAG + kind)] for kind, model in kinds.items())
    rule = f"must have one of the types {', '.join(kinds)}"
    discriminator = Discriminator(tag, custom_error_type="rule", custom_error_message=rule)
    return Annotated[Union[members], discriminator]  # noqa: UP007


class Document(BaseModel):
    """A JSON object. A null counts as absent, and no value is converted to another type."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)

    meaningful_nulls: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def check_other_key(cls, key: Any, value: object) -> None:
        """Check a key that is no field. By default, it is ignored."""

    @model_validator(mode="before")
    @classmethod
    def _own_fields(cls, values: object) -> dict[str, Any]:
        values = {} if values is None else values
        if not isinstance(values, Mapping):
            raise Invalid("must be an object")
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        # A missing field is checked as a null, so that its refusal states its rule.
        own = {name: None for name, field in fields.items() if field.is_required()}
        for key, value in values.items():
            if key not in fields:
                cls.check_other_key(key, value)
            elif value is not None or key in cls.meaningful_nulls:
                own[key] = value
        return own
