"""Reads a model's JSON files through pydantic models, with errors that name the file and key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ValidationError

from ..errors import StartupError
from .validation import Document, first_refusal, integer, number

Keys = TypeVar("Keys", bound=Document)

Size = Annotated[int, integer(1, exact=True)]
# Of layers, or of a head's columns. Reading a config makes a list this long.
SmallSize = Annotated[int, integer(1, 2**16, exact=True)]
Count = Annotated[int, integer(0, exact=True)]
Positive = Annotated[float, number(0, above=True)]
NonNegative = Annotated[float, number(0)]
# One id, or a list of them.
Ids = Annotated[list[Count], BeforeValidator(lambda ids: ids if isinstance(ids, list) else [ids])]


@dataclass(frozen=True)
class Fields:
    """A file's object, or an object inside it. A null counts as absent."""

    values: Mapping[str, Any]
    prefix: str = "config.json: "  # where the keys are

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def read(self, keys: type[Keys]) -> Keys:
        try:
            return keys.model_validate(self.values)
        except ValidationError as error:
            refusal = first_refusal(error)
            raise self.refuse(str(refusal.location[0]), f"it {refusal.rule}") from None

    def refuse(self, key: str, reason: str) -> StartupError:
        found = json.dumps(self.values[key], default=str)[:80] if key in self.values else "missing"
        return StartupError(f"{self.prefix}{key} is {found}; {reason}")

    def with_defaults(self, **defaults: Any) -> "Fields":
        absent = {key: value for key, value in defaults.items() if key not in self}
        return Fields({**self.values, **absent}, self.prefix)

    def section(self, key: str) -> "Fields":
        values = self.values[key] if key in self else {}
        if not isinstance(values, Mapping):
            raise self.refuse(key, "it must be an object")
        return Fields(values, f"{self.prefix}{key}.")
