"""What the front end remembers of the body that a request came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..scheduler.request import OutputOptions
from .protocol import GenerateRequest


@dataclass(frozen=True, kw_only=True)
class Origin(OutputOptions):
    """A request without one, such as a health probe, is neither counted nor recorded."""

    body: GenerateRequest
    chat: Mapping[str, Any] | None = None  # the fields that `body` was made of
    repeat_key: str = ""  # empty if a repeat of the request should get the same answer
