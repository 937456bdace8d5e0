"""Answers a list of prompts, and writes their transcript.

Lines are appended in order and hold nothing that follows the load, so a run can resume.
"""

import fcntl
import json
from collections import Counter
from contextlib import aclosing
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tqdm import tqdm

from ..client.weights_digest import are_comparable, digest
from ..errors import InputError
from .format import Header, Json, Line, encode, private
from .header import CHAT_FLAGS
from .jsonl import Record
from .reading import parse, parse_header
from .tasks import CHAT, RESPONSES, Answered, Answerer, Prepared, Question, Route, Task


class PromptRow(NamedTuple):
    record: Record
    route: Route
    body: Json  # for that route
    labels: Json  # the row's other keys
    has_nonfinite_label: bool

    @property
    def is_chat(self) -> bool:
        return self.route in (CHAT, RESPONSES)


class Written(NamedTuple):
    kept: int  # requests that an earlier run had answered
    failed: int  # answers that the model could not finish


def _own_record(path: Path, number: int, data: bytes) -> Record:
    """Parse a line, which must be exactly as `run` wrote it to be part of the same final file."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    record = Record(path, number, value if isinstance(value, dict) else {})
    if encode(record.value) != data:
        raise record.error("this line was not written by run")
    return record


def _check_same_run(path: Path, theirs: Header, ours: Header) -> None:
    if theirs.version != ours.version:
        raise InputError(f"{path} is from release {theirs.release}, which can finish it")
    if differences := theirs.differences(ours):
        raise InputError(f"{path} has a {'; '.join(map(str.strip, differences))}")
    if not are_comparable(theirs.weights, ours.weights):
        raise InputError(f"{path} may have other weights, since the digests cannot be compared")
    if theirs.requests_digest != ours.requests_digest:
        raise InputError(
            f"{path} answers other prompts, or has other sampling parameters or --random-seed"
        )


def _resume(file: BinaryIO, path: Path, header: Header, lines: list[Line]) -> Written:
    """Leave the file ending with its last whole line. Another run's file is refused, untouched."""
    first = file.readline()
    ours = encode(header)
    if first != ours and ours.startswith(first):  # the file is new, or was cut inside its header
        file.write(ours[len(first) :])
        return Written(0, 0)
    _check_same_run(path, parse_header(_own_record(path, 1, first)), header)
    kept = 0
    failed = 0
    size = len(first)
    for data in file:
        if not data.endswith(b"\n"):
            break
        record = _own_record(path, kept + 2, data)
        line = parse(record, Line)
        expected = lines[kept] if kept < len(lines) else None
        if expected and line.index == kept and line.llguidance != expected.llguidance:
            raise record.error(
                f"its grammar was compiled by llguidance {line.llguidance}, "
                f"not {expected.llguidance}"
            )
        if encode(line.replace(answers=[])) != encode(expected):
            raise record.error("this is not the line for the next prompt")
        kept += 1
        failed += sum(answer.is_aborted for answer in line.answers)
        size += len(data)
    file.truncate(size)
    return Written(kept, failed)


async def _prepare(answerer: Answerer, rows: list[PromptRow]) -> tuple[list[Line], list[Question]]:
    """Return each row's line without its answers, and the question that asks for those."""
    lines = []
    questions = []
    counts = Counter[str]()
    preparing = (
        Question(row.record, Task(action="prepare", route=row.route, body=row.body)) for row in rows
    )
    async with aclosing(answerer.in_order(preparing, Prepared)) as results:
        for index, row in enumerate(rows):
            prepared = await anext(results)
            request = prepared.line.request
            # Repeats are counted here, in the file's order, so that other clients have no say.
            if key := prepared.repeat_key:
                request.get("sampling_params", request)["sample_index"] = counts[key]
                counts[key] += prepared.samples
            lines.append(prepared.line.replace(index=index, labels=row.labels or None))
            task = Task(action="answer", body=request)
            questions.append(Question(row.record, task, prepared.samples))
    return lines, questions


def _header(served: Header, lines: list[Line]) -> Header:
    requests_digest = digest(line.request for line in lines)
    header = served.replace(
        requests=len(lines), requests_digest=requests_digest, weight_updates=None
    )
    if any(line.is_chat for line in lines):
        return header
    flags = {name: value for name, value in header.flags.items() if name not in CHAT_FLAGS}
    return header.replace(chat=None, flags=flags)


async def run(answerer: Answerer, rows: list[PromptRow], path: Path) -> Written:
    """Write or finish the transcript at `path`. Every row is checked before any is answered."""
    lines, questions = await _prepare(answerer, rows)
    header = _header(answerer.described.header, lines)
    with open(path, "a+b", opener=private) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {path}") from None
        file.seek(0)
        try:
            kept, failed = _resume(file, path, header, lines)
        except InputError as error:
            raise InputError(
                f"cannot resume: {error}. Remove the file, or choose another --output"
            ) from None
        with tqdm(desc="Generating", total=len(lines), initial=kept, unit="request") as progress:
            async with aclosing(answerer.in_order(questions[kept:], Answered)) as results:
                for line in lines[kept:]:
                    answers = (await anext(results)).answers
                    file.write(encode(line.replace(answers=answers)))
                    file.flush()
                    failed += sum(answer.is_aborted for answer in answers)
                    progress.update()
    return Written(kept, failed)
