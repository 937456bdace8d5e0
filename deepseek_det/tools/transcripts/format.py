"""The file: a header line, then one line for each request.

Every released version must stay readable.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError, model_validator

from ...config.validation import Document, Invalid, first_refusal
from ...frontend.request_output import RequestOutput
from ..jsonl import InputError, Record, read_records

Json = dict[str, Any]
Form = TypeVar("Form", bound=Document)

FORMAT = "deepseek-det-transcript"
VERSION = 1
# The flags that say which model answered, and those that say how it was run.
MODEL_FLAGS = (
    "model_path",
    "revision",
    "tokenizer_path",
    "load_format",
    "json_model_override_args",
)
RUN_FLAGS = ("skip_tokenizer_init", "dtype", "context_length", "device", "attention_backend")


@dataclass(frozen=True)
class Setup:
    """All that an answer depends on, besides its request."""

    fingerprint: str
    fingerprint_parts: Json
    weights: str
    tokenizer: str

    def differences(self, here: "Setup") -> list[str]:
        found = []
        if self.fingerprint != here.fingerprint:
            theirs = self.fingerprint_parts
            ours = here.fingerprint_parts
            found.append(
                f"different fingerprint: {self.fingerprint} in the transcript, "
                f"{here.fingerprint} here"
            )
            for key in sorted(theirs.keys() | ours.keys()):
                if theirs.get(key) != ours.get(key):
                    found.append(
                        f"  {key}: {theirs.get(key)} in the transcript, {ours.get(key)} here"
                    )
        for name in ("weights", "tokenizer"):
            if getattr(self, name) != getattr(here, name):
                found.append(
                    f"different {name}: {getattr(self, name)} in the transcript, "
                    f"{getattr(here, name)} here"
                )
        return found


@dataclass(frozen=True)
class Header:
    setup: Setup
    flags: Json
    requests: int
    requests_digest: str
    other_keys: tuple[str, ...] = ()  # in the file, and not of the format

    def as_json(self) -> Json:
        return {
            "format": FORMAT,
            "version": VERSION,
            **vars(self.setup),
            "flags": self.flags,
            "requests": self.requests,
            "requests_digest": self.requests_digest,
        }


def digest(values: Iterable[Any]) -> str:
    """Of JSON values, however they were spelt:
    a tool that rewrites a file may sort keys, or turn 1.0 into 1.
    """
    total = hashlib.sha256()
    for value in values:
        plain = json.loads(
            json.dumps(value), parse_float=lambda text: int(x) if (x := float(text)) % 1 == 0 else x
        )
        total.update(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode() + b"\n")
    return f"sha256:{total.hexdigest()}"


def encode(value: Json) -> bytes:
    """One line, in ASCII. A float's shortest decimal form gives back every bit."""
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def answer_json(answer: RequestOutput) -> Json:
    """Leaves out all that follows the load, such as times and cache hits."""
    result = answer.as_dict()
    finish = result["meta_info"]["finish_reason"] or {}
    return {
        **({"text": result["text"]} if "text" in result else {}),
        "output_ids": result["output_ids"],
        "logprobs": [entry[0] for entry in result["meta_info"]["output_token_logprobs"]],
        "finish_reason": {
            key: finish[key] for key in ("type", "matched", "length") if key in finish
        },
    }


class _Version(Document):
    version: int


class _Flags(Document):
    model_path: str


class _HeaderLine(Document):
    fingerprint: str
    fingerprint_parts: dict[Any, Any]
    weights: str
    tokenizer: str
    flags: _Flags
    requests: int
    requests_digest: str


class _Request(Document):
    meaningful_nulls = ("text", "input_ids")

    text: str = ""
    input_ids: list[int] = []
    sampling_params: dict[Any, Any]

    @model_validator(mode="before")
    @classmethod
    def _has_one_prompt(cls, values: Any) -> Any:
        forms = ({"text", "sampling_params"}, {"input_ids", "sampling_params"})
        if not isinstance(values, dict) or values.keys() not in forms:
            raise Invalid("must hold sampling_params, either text or input_ids, and nothing else")
        return values


class _Answer(Document):
    meaningful_nulls = ("text",)

    output_ids: list[int]
    logprobs: list[float | None]
    finish_reason: dict[Any, Any]
    text: str = ""


class _RequestLine(Document):
    index: int
    prompt_ids: list[int]
    request: _Request
    answers: list[_Answer]


def _read(record: Record, form: type[Form]) -> Form:
    try:
        return form.model_validate(record.value)
    except ValidationError as error:
        refusal = first_refusal(error)
        raise record.error(f"{refusal.field} {refusal.rule}") from None


def parse_header(record: Record) -> Header:
    if record.value.get("format") != FORMAT:
        raise record.error("this is not the header of a transcript")
    version = _read(record, _Version).version
    if version != VERSION:
        raise record.error(
            f"the format has version {version}, and this release reads {VERSION}; upgrade it"
        )
    line = _read(record, _HeaderLine)
    setup = Setup(line.fingerprint, line.fingerprint_parts, line.weights, line.tokenizer)
    others = record.value.keys() - {"format", "version", *_HeaderLine.model_fields}
    flags = record.value["flags"]
    return Header(setup, flags, line.requests, line.requests_digest, tuple(sorted(others)))


def other_keys(record: Record) -> set[str]:
    """Those of a request's line that no engine could check, `labels` among them."""
    return record.value.keys() - _RequestLine.model_fields.keys()


def check_line(record: Record) -> Record:
    """Checks the types alone. Whether the values are right is for `verify` to say."""
    _read(record, _RequestLine)
    return record


def read_transcript(path: Path) -> tuple[Header, list[Record]]:
    records = read_records(path)
    first = next(records, None)
    if first is None:
        raise InputError(f"{path} is empty")
    return parse_header(first), [check_line(record) for record in records]
