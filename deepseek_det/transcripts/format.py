"""The transcript file: a header, then one line for each request. Writers and readers share this.

docs/reference/transcripts.md describes each key. The models check only the file's shape, which all
versions have in common. Whether a request is valid depends on the release that wrote it, so a
request is parsed only when it is replayed.
"""

import base64
import json
import math
import os
import struct
from typing import Any, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from ..client.weights_digest import are_comparable
from ..config.validation import Invalid

Json = dict[str, Any]

FORMAT: Final = "deepseek-det-transcript"
VERSION = 3
FIRST_RELEASE = "0.1.0"  # which did not name itself in its files
PROMPT_KEYS = ("text", "input_ids", "messages")
# The log-probs that a request may ask for, besides those of its answer's own tokens.
TABLES = (
    "input_token_logprobs",
    "input_top_logprobs",
    "input_token_ids_logprobs",
    "output_top_logprobs",
    "output_token_ids_logprobs",
)


class StoredObject(BaseModel):
    """A JSON object that keeps unknown keys, so that `verify` can say that it has not read them."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow", defer_build=True)

    @property
    def other_keys(self) -> list[str]:
        return sorted(self.model_extra or ())

    def as_json(self) -> Json:
        fields = {name: value for name, value in vars(self).items() if value is not None}
        return fields | (self.model_extra or {})

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Header(StoredObject):
    """The first line names all that the answers depend on, besides their requests."""

    format: Literal["deepseek-det-transcript"]
    version: int
    release: str = FIRST_RELEASE
    fingerprint: str
    fingerprint_parts: Json  # its keys differ between releases
    weights: str
    tokenizer: str
    chat: Json | None = None
    flags: Json
    # `run` knows its requests beforehand. A server's recording has `weight_updates` instead.
    requests: int | None = None
    requests_digest: str | None = None
    weight_updates: int | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if {self.requests is None, self.requests_digest is None} != {self.is_recording}:
            raise Invalid("the header must have requests and requests_digest, or weight_updates")
        if not isinstance(self.flags.get("model_path"), str):
            raise Invalid("flags.model_path must be a string")
        return self

    @property
    def is_recording(self) -> bool:
        return self.weight_updates is not None

    def differences(
        self, other: "Header", ours: str = "in the transcript", theirs: str = "here"
    ) -> list[str]:
        """List what differs between the setups. Weights that cannot be compared do not."""

        def both(first: object, second: object) -> str:
            return f"{first} {ours}, {second} {theirs}"

        def parts(first: Json, second: Json) -> list[str]:
            keys = changed_keys(first, second)
            return [f"  {key}: {both(first.get(key), second.get(key))}" for key in keys]

        found = []
        if self.fingerprint != other.fingerprint:
            found.append(f"different fingerprint: {both(self.fingerprint, other.fingerprint)}")
            found += parts(self.fingerprint_parts, other.fingerprint_parts)
        if self.weights != other.weights and are_comparable(self.weights, other.weights):
            found.append(f"different weights: {both(self.weights, other.weights)}")
        if self.tokenizer != other.tokenizer:
            found.append(f"different tokenizer: {both(self.tokenizer, other.tokenizer)}")
        if self.chat and other.chat and (changed := parts(self.chat, other.chat)):
            found += ["different chat settings:", *changed]
        return found


class StoredAnswer(StoredObject):
    text: str | None = None  # None without a tokenizer
    output_ids: list[int]
    # JSON has no infinity, so that is None. A recording lacks the list if the engine stopped first.
    logprobs: list[float | None] | None = None
    packed_logprobs: str | None = None  # how a recording spells `logprobs`, which is faster
    finish_reason: Json
    input_token_logprobs: list[Any] | None = None
    input_top_logprobs: list[Any] | None = None
    input_token_ids_logprobs: list[Any] | None = None
    output_top_logprobs: list[Any] | None = None
    output_token_ids_logprobs: list[Any] | None = None
    message: Json | None = None  # `run` writes it for a chat

    @property
    def is_aborted(self) -> bool:
        return self.finish_reason.get("type") == "abort"

    def unpacked(self) -> Self:
        """Return the answer with its log-probs as numbers. Raises ValueError if they are none."""
        if self.packed_logprobs is None or self.logprobs is not None:
            return self
        packed = base64.b64decode(self.packed_logprobs, validate=True)
        if len(packed) % 4:
            raise ValueError("a float32 has four bytes")
        logprobs = [finite(value) for (value,) in struct.iter_unpack("<f", packed)]
        return self.replace(logprobs=logprobs, packed_logprobs=None)


class Line(StoredObject):
    """One request and its answers."""

    index: int
    labels: Any = None
    request: Json  # a body for /generate, or a chat
    prompt_ids: list[int] | None = None  # a recording leaves them out beside `input_ids`
    # A recording leaves out a large field that an earlier line has, and names that line here.
    same_as: dict[str, int] | None = None
    llguidance: str | None = None  # the library's version, if the request has a grammar
    weight_version: Any = None
    spans_update: bool | None = None
    answers: list[StoredAnswer]

    @field_validator("request")
    @classmethod
    def _has_known_shapes(cls, request: Json) -> Json:
        kinds = {"text": str, "input_ids": list, "messages": list, "sampling_params": dict}
        names = {str: "a string", list: "a list", dict: "an object"}
        for key, kind in kinds.items():
            if key in request and not isinstance(request[key], kind):
                raise Invalid(f"must be {names[kind]}", key)
        if not all(isinstance(message, dict) for message in request.get("messages", ())):
            raise Invalid("must be a list of objects", "messages")
        return request

    @property
    def is_chat(self) -> bool:
        return "messages" in self.request


def changed_keys(first: Json, second: Json) -> list[str]:
    keys = sorted(first.keys() | second.keys())
    return [key for key in keys if first.get(key) != second.get(key)]


def finite(logprob: float) -> float | None:
    return None if logprob == -math.inf else logprob


def exact(logprob: float | None) -> str:
    """Spell a log-prob so that == tells the two zeros apart, and equates NaNs."""
    return "none" if logprob is None else float(logprob).hex()


_encoder = json.JSONEncoder(separators=(",", ":"), default=StoredObject.as_json)


def encode(value: object, in_pieces: bool = False) -> bytes:
    """Return one line of ASCII. A float's shortest decimal form gives back every bit.

    Encoding `in_pieces` is slower, but does not keep the GIL from the other threads.
    """
    text = "".join(_encoder.iterencode(value)) if in_pieces else _encoder.encode(value)
    return text.encode() + b"\n"


def private(path: str, flags: int) -> int:
    """An opener for `open`. A file that holds prompts is created for its owner alone."""
    return os.open(path, flags, 0o600)
