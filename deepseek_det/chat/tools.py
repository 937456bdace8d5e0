"""A chat's tools and its answer's format, as they are sent."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator
from pydantic.json_schema import SkipJsonSchema

from ..config.validation import Invalid, text
from ..errors import RequestError
from ..generation import limits
from ..generation.offload import is_small
from ..generation.protocol import Body, listing
from .parsers.call_formats import TOOL_NAME

Schema = dict[str, Any]
MODES = ("none", "auto", "required")


def check_json(value: object, field: str, longest: int) -> None:
    """For data that is written out again as it came."""
    if not is_small(value, longest, 1):
        raise RequestError(f"{field} may have at most {longest} characters")
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise RequestError(f"{field} may have only finite numbers") from None


def _is_a_name(name: str) -> str:
    if not re.fullmatch(TOOL_NAME, name):
        raise Invalid("may have only ASCII letters, digits, _, - and .")
    return name


ToolName = Annotated[str, text(limits.TOOL_NAME_LENGTH, empty=False), AfterValidator(_is_a_name)]


class Function(Body):
    name: ToolName
    description: Annotated[str, text()] = ""
    parameters: Schema | None = None
    strict: bool = False
    given: SkipJsonSchema[Any] = None  # its keys in the order sent, which a template may print

    @model_validator(mode="before")
    @classmethod
    def _keep_order(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        keys = ("name", "description", "parameters", "strict")
        given = {key: values[key] for key in values if key in keys and values[key] is not None}
        return {**values, "given": given}


class _Typed(Body):
    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, values: Any) -> Any:
        """First, since another kind of tool has other keys."""
        if isinstance(values, Mapping) and values.get("type") not in (None, "function"):
            raise Invalid("must be function: this server runs no tools of its own", "type")
        return values


class Tool(_Typed):
    type: Literal["function"] = "function"
    function: Function


class FlatTool(Function, _Typed):
    """As /v1/responses takes it."""

    always_off = ["defer_loading"]

    type: Literal["function"]


def tool_list() -> Any:
    return listing("tools", most=limits.TOOLS)


class _Named(Body):
    name: ToolName


class NamedChoice(_Typed):
    type: Literal["function"] = "function"
    function: _Named


class FlatNamedChoice(_Named, _Typed):
    type: Literal["function"]


def mode_or(named: type[Body]) -> PlainValidator:
    def check(value: object) -> object:
        if isinstance(value, Mapping):
            return named.model_validate(value)
        if value not in MODES:
            raise Invalid(f"must be one of {', '.join(MODES)}, or an object that names a function")
        return value

    described: Any = Literal["none", "auto", "required"]
    return PlainValidator(check, json_schema_input_type=described | named)


class NamedSchema(Body):
    """A schema is always enforced, whatever `strict` says. The model is not shown it."""

    labels = ["name", "description"]

    schema_: Schema = Field(alias="schema")
    strict: bool = True


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Invalid("must have a schema if, and only if, its type is json_schema")
        return self

    @property
    def enforced(self) -> Schema | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None
