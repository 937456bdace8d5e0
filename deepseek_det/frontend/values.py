"""Typed reading of a request's fields, with errors that name the field."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from ..errors import RequestError


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


@dataclass(frozen=True)
class Values:
    """A null counts as absent."""

    items: Mapping[str, Any]
    prefix: str = ""

    def refuse(self, key: str, rule: str) -> RequestError:
        try:
            shown = reprlib.repr(self.items.get(key)).encode("ascii", "backslashreplace").decode()
        except ValueError:  # an integer with more digits than Python prints
            shown = "a huge number"
        return RequestError(f"{self.prefix}{key} {rule}; got {shown}")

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
        if not is_integer(value) or not least <= value <= most:
            raise self.refuse(key, f"must be an integer from {least} to {most}")
        return int(value)

    def number(self, key: str, default: float, least: float, most: float, above: bool = False) -> float:
        value = self.get(key, default)
        if (
            not isinstance(value, Real)
            or isinstance(value, bool)
            or not least <= value <= most
            or above
            and value == least
        ):  # type: ignore[operator]
            raise self.refuse(
                key, f"must be a number {'above' if above else 'of at least'} {least:g} and at most {most:g}"
            )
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

    def token_ids(self, key: str, vocab_size: int, most: int | None = None) -> list[int]:
        value = self.get(key, [])
        if not isinstance(value, list | tuple):
            raise self.refuse(key, "must be a list of token ids")
        if most is not None and len(value) > most:
            raise self.refuse(key, f"may have at most {most} ids")
        if set(map(type, value)) != {int} or min(value) < 0 or max(value) >= vocab_size:  # the quick test failed
            return [
                Values({f"{key}[{i}]": -1 if v is None else v}, self.prefix).integer(
                    f"{key}[{i}]", 0, 0, vocab_size - 1
                )
                for i, v in enumerate(value)
            ]
        return list(value)

    def section(self, key: str) -> "Values":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.refuse(key, "must be an object")
        return Values(value, f"{self.prefix}{key}.")

    def refuse_if_set(self, keys: Collection[str]) -> None:
        for key in keys:
            if self.get(key) not in (None, False, "", [], {}):
                raise self.refuse(key, "is not supported")
