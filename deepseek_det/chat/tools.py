"""The functions that a chat offers as tools, and the schemas that a request brings."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, model_validator
from pydantic.json_schema import SkipJsonSchema

from ..config.validation import Invalid, text
from ..errors import RequestError
from ..generation import limits
from ..generation.grammars import json_rule
from ..generation.offload import size_of
from ..generation.protocol import Body
from ..generation.schemas import Schema
from .parsers.call_formats import TOOL_NAME

GRAMMAR_KEY = "x-grammar"  # in the schema of a string argument: a custom tool's grammar


def check_json(value: object, field: str, longest: int) -> None:
    """Check data that will be written out again as it came."""
    if size_of(value, longest) > longest:
        raise RequestError(f"{field} may have at most {longest} characters")
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise RequestError(f"{field} has a lone surrogate") from None
    except ValueError:
        raise RequestError(f"{field} may have only finite numbers") from None


def schema_rule(schema: Schema, field: str) -> str:
    """Check a request's schema, and return the right side of a Lark rule that matches it."""
    check_json(schema, field, limits.GRAMMAR_LENGTH)
    try:
        return json_rule(schema)
    except Invalid as error:
        raise RequestError(f"{field} {error}") from None


def _is_a_name(name: str) -> str:
    if not re.fullmatch(TOOL_NAME, name):
        raise Invalid("may have only ASCII letters, digits, _, - and ., and :: after a namespace")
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
