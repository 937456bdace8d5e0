"""Reads the file: a header line, then one line for each request.

Every released version must stay readable.
"""

import base64
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from ...config.validation import Document, first_refusal
from ...server.transcripts.forms import LineForm
from ...server.transcripts.header import FORMAT, VERSION, Header, Setup
from ..jsonl import CutShort, InputError, Record, read_records

Form = TypeVar("Form", bound=Document)

FIRST_RELEASE = "0.1.0"  # which did not name itself


class Transcript(NamedTuple):
    path: Path
    header: Header
    records: list[Record]


class _Version(Document):
    version: int


class _Flags(Document):
    model_path: str


class _SharedHeader(Document):
    fingerprint: str
    fingerprint_parts: dict[Any, Any]
    weights: str
    tokenizer: str
    flags: _Flags


class _FirstHeader(_SharedHeader):
    requests: int
    requests_digest: str


class _RunHeader(_FirstHeader):
    release: str
    chat: dict[Any, Any] | None = None


class _RecordingHeader(_SharedHeader):
    release: str
    chat: dict[Any, Any]
    weight_updates: int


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
    if not 1 <= version <= VERSION:
        raise record.error(
            f"the format has version {version}, and this release reads up to {VERSION}; upgrade it"
        )
    form: type[_SharedHeader] = _FirstHeader
    if version > 1:
        form = _RunHeader if "requests" in record.value else _RecordingHeader
    line = _read(record, form)
    own = {key: record.value.get(key) for key in form.model_fields}
    return Header(
        setup=Setup(
            line.fingerprint, line.fingerprint_parts, line.weights, line.tokenizer, own.get("chat")
        ),
        flags=record.value["flags"],
        version=version,
        release=own.get("release") or FIRST_RELEASE,
        requests=own.get("requests"),
        requests_digest=own.get("requests_digest"),
        weight_updates=own.get("weight_updates"),
        other_keys=tuple(sorted(record.value.keys() - {"format", "version", *own})),
    )


def other_keys(record: Record) -> set[str]:
    """Those of a request's line that no engine could check, `labels` among them."""
    return record.value.keys() - LineForm.model_fields.keys()


def check_line(record: Record) -> Record:
    _read(record, LineForm)
    return record


def _unpack(record: Record) -> None:
    """Spell out what a server, to save its time, has left out or packed."""
    request = record.value.get("request")
    if isinstance(request, dict) and "input_ids" in request:
        record.value.setdefault("prompt_ids", request["input_ids"])
    answers = record.value.get("answers")
    for answer in answers if isinstance(answers, list) else ():
        if isinstance(answer, dict) and "packed_logprobs" in answer and "logprobs" not in answer:
            try:
                packed = base64.b64decode(answer.pop("packed_logprobs"), validate=True)
                values = [value for (value,) in struct.iter_unpack("<f", packed)]
            except (TypeError, ValueError, struct.error):
                raise record.error("packed_logprobs must be float32 values in base64") from None
            answer["logprobs"] = [None if value == -math.inf else value for value in values]


def _only_file(folder: Path) -> Path:
    paths = sorted(folder.glob("*.jsonl"))
    if len(paths) != 1:
        advice = f"; name one, such as {paths[-1]}" if paths else ""
        raise InputError(f"{folder} holds {len(paths)} transcripts{advice}")
    return paths[0]


def read_transcript(path: Path) -> Transcript:
    """A folder stands for the one transcript in it."""
    path = _only_file(path) if path.is_dir() else path
    lines = read_records(path)
    first = next(lines, None)
    if first is None:
        raise InputError(f"{path} is empty")
    header = parse_header(first)
    records = []
    try:
        for record in lines:
            if header.is_recording:
                _unpack(record)
            records.append(check_line(record))
    except CutShort:
        if not header.is_recording:  # no client has had the answer that a server was writing
            raise
    return Transcript(path, header, records)
