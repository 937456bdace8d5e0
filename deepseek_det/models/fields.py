"""Typed reading of a config.json, with errors that name the key."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import StartupError


@dataclass(frozen=True)
class Fields:
    """A null counts as absent. Without a default, a key is required."""

    values: Mapping[str, Any]
    prefix: str = "config.json: "  # where the keys are

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> "Fields":
        return Fields({**self.values, **{key: self.get(key, value) for key, value in defaults.items()}}, self.prefix)

    def refuse(self, key: str, reason: str) -> StartupError:
        found = json.dumps(self.values[key], default=str)[:80] if key in self.values else "missing"
        return StartupError(f"{self.prefix}{key} is {found}; {reason}")

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            raise self.refuse(key, f"it must be an integer of at least {least}")
        return value

    def integers(self, key: str) -> tuple[int, ...]:
        """None, one or a list of ids."""
        value = self.get(key, [])
        items = value if isinstance(value, list) else [value]
        return tuple(Fields({key: item}, self.prefix).integer(key, least=0) for item in items)

    def number(self, key: str, default: float | None = None, allow_zero: bool = False) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or allow_zero):
            raise self.refuse(key, "it must be a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != count:
            raise self.refuse(key, f"it must be a list of {count} numbers")
        return tuple(Fields({key: value}, self.prefix).number(key) for value in values)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.refuse(key, "it must be true or false")
        return value

    def choice(self, key: str, allowed: tuple[str, ...], default: str | None = None) -> str:
        value = self.get(key, default)
        if value not in allowed:
            raise self.refuse(key, f"supported: {', '.join(allowed)}")
        return str(value)

    def section(self, key: str) -> "Fields":
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise self.refuse(key, "it must be an object")
        return Fields(values, f"{self.prefix}{key}.")
