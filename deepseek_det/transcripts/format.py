"""The file: a header line, then one line for each request. Every released version must stay readable."""

import hashlib
import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from types import NoneType
from typing import Any

from ..frontend.answer import Answer
from ..jsonl import InputError, Row, read_rows

Json = dict[str, Any]

FORMAT = "deepseek-det-transcript"
VERSION = 1
# The flags that say which model answered, and those that say how it was run.
MODEL_FLAGS = ("model_path", "revision", "tokenizer_path", "load_format", "json_model_override_args")
RUN_FLAGS = ("skip_tokenizer_init", "dtype", "context_length", "device", "attention_backend")

_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", float: "a number", NoneType: "null"}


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
            theirs, ours = self.fingerprint_parts, here.fingerprint_parts
            found.append(f"different fingerprint: {self.fingerprint} in the transcript, {here.fingerprint} here")
            for key in sorted(theirs.keys() | ours.keys()):
                if theirs.get(key) != ours.get(key):
                    found.append(f"  {key}: {theirs.get(key)} in the transcript, {ours.get(key)} here")
        for name in ("weights", "tokenizer"):
            if getattr(self, name) != getattr(here, name):
                found.append(f"different {name}: {getattr(self, name)} in the transcript, {getattr(here, name)} here")
        return found


@dataclass(frozen=True)
class Header:
    setup: Setup
    flags: Json
    requests: int
    requests_digest: str

    def as_json(self) -> Json:
        return {
            "format": FORMAT, "version": VERSION, **vars(self.setup), "flags": self.flags, "requests": self.requests,
            "requests_digest": self.requests_digest,
        }  # fmt: skip


def digest(values: Iterable[Any]) -> str:
    """Of JSON values, however they were spelt: a tool that rewrites a file may sort keys, or turn 1.0 into 1."""
    total = hashlib.sha256()
    for value in values:
        plain = json.loads(json.dumps(value), parse_float=lambda text: int(x) if (x := float(text)) % 1 == 0 else x)
        total.update(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode() + b"\n")
    return f"sha256:{total.hexdigest()}"


def encode(value: Json) -> bytes:
    """One line, in ASCII. A float's shortest decimal form gives back every bit."""
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def answer_json(answer: Answer) -> Json:
    """Leaves out all that follows the load, such as times and cache hits."""
    result = answer.as_dict()
    finish = result["meta_info"]["finish_reason"] or {}
    return {
        **({"text": result["text"]} if "text" in result else {}),
        "output_ids": result["output_ids"],
        "logprobs": [entry[0] for entry in result["meta_info"]["output_token_logprobs"]],
        "finish_reason": {key: finish[key] for key in ("type", "matched", "length") if key in finish},
    }


def _field(row: Row, owner: Json, key: str, kind: type, *item_kinds: type) -> Any:
    value = owner.get(key)
    if type(value) is not kind:
        raise row.error(f"{key} must be {_KINDS[kind]}")
    if item_kinds and not set(map(type, owner[key])) <= set(item_kinds):
        raise row.error(f"each item of {key} must be {_KINDS[item_kinds[0]]}")
    return value


def parse_header(row: Row) -> Header:
    value = row.value
    if value.get("format") != FORMAT:
        raise row.error("this is not the header of a transcript")
    if _field(row, value, "version", int) != VERSION:
        raise row.error(f"the format has version {value['version']}, and this release reads {VERSION}; upgrade it")
    setup = [_field(row, value, item.name, str if item.type is str else dict) for item in fields(Setup)]
    flags = _field(row, value, "flags", dict)
    _field(row, flags, "model_path", str)
    return Header(Setup(*setup), flags, _field(row, value, "requests", int), _field(row, value, "requests_digest", str))


def check_record(row: Row) -> Row:
    """Checks the types alone. Whether the values are right is for `verify` to say."""
    _field(row, row.value, "index", int)
    _field(row, row.value, "prompt_ids", list, int)
    request = _field(row, row.value, "request", dict)
    if request.keys() not in ({"text", "sampling_params"}, {"input_ids", "sampling_params"}):
        raise row.error("request must hold sampling_params, either text or input_ids, and nothing else")
    if "text" in request:
        _field(row, request, "text", str)
    else:
        _field(row, request, "input_ids", list, int)
    _field(row, request, "sampling_params", dict)
    for answer in _field(row, row.value, "answers", list, dict):
        _field(row, answer, "output_ids", list, int)
        logprobs = _field(row, answer, "logprobs", list, float, int, NoneType)
        if any(type(value) is int and abs(value) > sys.float_info.max for value in logprobs):
            raise row.error("a log-prob is too large for a float")
        _field(row, answer, "finish_reason", dict)
        if "text" in answer:
            _field(row, answer, "text", str)
    return row


def read_transcript(path: Path) -> tuple[Header, list[Row]]:
    rows = read_rows(path)
    first = next(rows, None)
    if first is None:
        raise InputError(f"{path} is empty")
    return parse_header(first), [check_record(row) for row in rows]
