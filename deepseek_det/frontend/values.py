"""Typed reading of a request's fields, with errors that name the field."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from ..errors import RequestError


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_set(value: object) -> bool:
    """Clients spell out the fields that they do not use, as null, false, zero or empty, or a null per prompt."""
    if isinstance(value, list):
        return any(item is not None for item in value)
    return bool(value) if isinstance(value, str | int | float | dict) else value is not None


def shown(value: object) -> str:
    """Short, on one line and in ASCII, whatever a user sent."""
    try:
        return reprlib.repr(value).encode("ascii", "backslashreplace").decode()[:200]
    except ValueError:  # an integer with more digits than Python prints
        return "a huge number"


@dataclass(frozen=True)
class Values:
    """A null counts as absent. `names` has the user's word for each key that a route has translated."""

    items: Mapping[str, Any]
    prefix: str = ""
    names: Mapping[str, str] = field(default_factory=dict)

    def name(self, key: str) -> str:
        return self.prefix + self.names.get(key, key)

    def holding(self, key: str, value: Any) -> "Values":
        """For checking an item of a list, or a value made from a field."""
        return Values({key: value}, self.prefix, self.names)

    def refuse(self, key: str, rule: str) -> RequestError:
        return RequestError(f"{self.name(key)} {rule}; got {shown(self.items.get(key))}")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.items.get(key)
        return default if value is None else value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.refuse(key, "must be true or false")
        return value

    def integer(self, key: str, default: int, least: int, most: int) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # a larger one has lost digits
            value = int(value)
        if not is_integer(value) or not least <= value <= most:
            raise self.refuse(key, f"must be an integer from {least} to {most}")
        return int(value)

    def number(self, key: str, default: float, least: float, most: float, above: bool = False) -> float:
        value = self.get(key, default)
        if not _is_number(value) or not least <= value <= most or (above and value == least):
            bound = "above" if above else "of at least"
            raise self.refuse(key, f"must be a number {bound} {least:g} and at most {most:g}")
        return float(value)

    def text(self, key: str, longest: int | None = None) -> str:
        value = self.get(key)
        if not isinstance(value, str):
            raise self.refuse(key, "must be a string")
        if longest is not None and len(value) > longest:
            raise self.refuse(key, f"may have at most {longest} characters")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.refuse(key, f"has a lone surrogate at character {error.start}") from None
        return value

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(key, f"must be one of {', '.join(choices)}")
        return value

    def token_ids(self, key: str, vocab_size: int, most: int | None = None) -> list[int]:
        value = self.get(key, [])
        if not isinstance(value, list | tuple):
            raise self.refuse(key, "must be a list of token ids")
        if most is not None and len(value) > most:
            raise self.refuse(key, f"may have at most {most} ids")
        if set(map(type, value)) == {int} and min(value) >= 0 and max(value) < vocab_size:  # the quick way
            return list(value)
        for index, token in enumerate(value):
            if not is_integer(token) or not 0 <= token < vocab_size:
                rule = f"must be an integer from 0 to {vocab_size - 1}"
                raise RequestError(f"{self.name(key)}[{index}] {rule}; got {shown(token)}")
        return [int(token) for token in value]

    def section(self, key: str) -> "Values":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.refuse(key, "must be an object")
        return Values(value, f"{self.name(key)}." if self.names.get(key, key) else self.prefix, self.names)

    def refuse_if_set(self, keys: Collection[str]) -> None:
        for key in keys:
            if is_set(self.get(key)):
                raise RequestError(f"{self.prefix}{shown(key)[1:-1]} is not supported; got {shown(self.get(key))}")

    def allow_only(self, keys: Collection[str]) -> None:
        self.refuse_if_set([key for key in self.items if key not in keys])
