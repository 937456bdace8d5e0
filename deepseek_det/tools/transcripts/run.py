"""Writes a transcript.

Lines are appended in order and hold nothing that follows the load, so a run can resume.
"""

import fcntl
import json
from contextlib import aclosing
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tqdm import tqdm

from ...frontend.client import Client
from ..jsonl import InputError, Record
from .batches import in_order, requests_of
from .format import (
    MODEL_FLAGS,
    RUN_FLAGS,
    Header,
    Json,
    Setup,
    answer_json,
    check_line,
    digest,
    encode,
    parse_header,
)
from .prompts import Prompt


class Written(NamedTuple):
    kept: int  # requests that an earlier run had answered
    failed: int  # answers that the model could not finish


def _own_record(path: Path, number: int, line: bytes) -> Record:
    """Only a line exactly as `run` wrote it can be part of the same final file."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        value = None
    record = Record(path, number, value if isinstance(value, dict) else {})
    if encode(record.value) != line:
        raise record.error("this line was not written by run")
    return record


def _failures(answers: list[Json]) -> int:
    return sum(answer["finish_reason"].get("type") == "abort" for answer in answers)


def _resume(file: BinaryIO, path: Path, header: Header, lines: list[Json]) -> Written:
    """Leave the file ending with its last whole line.

    One that belongs to another run is refused, untouched.
    """
    ours = encode(header.as_json())
    first = file.readline()
    if first != ours and ours.startswith(first):  # new, or killed inside the header
        file.write(ours[len(first) :])
        return Written(0, 0)
    theirs = parse_header(_own_record(path, 1, first))
    if differences := theirs.setup.differences(header.setup):
        raise InputError(f"{path} has a {'; '.join(map(str.strip, differences))}")
    if theirs.requests_digest != header.requests_digest:
        raise InputError(f"{path} answers other prompts, or other sampling parameters")
    kept = 0
    failed = 0
    size = len(first)
    for line in file:
        if not line.endswith(b"\n"):
            break
        record = check_line(_own_record(path, kept + 2, line))
        if kept == len(lines) or not line.startswith(encode(lines[kept]).removesuffix(b"}\n")):
            raise record.error("this is not the line for the next prompt")
        kept = kept + 1
        failed = failed + _failures(record.value["answers"])
        size = size + len(line)
    file.truncate(size)
    return Written(kept, failed)


async def run(client: Client, setup: Setup, prompts: list[Prompt], path: Path) -> Written:
    """Every prompt is checked before any is answered."""
    groups = [requests_of(client, prompt.record, prompt.request) for prompt in prompts]
    lines: list[Json] = []
    for index, (prompt, (parsed, *_)) in enumerate(zip(prompts, groups, strict=True)):
        request = prompt.request
        # Left open, the limit could follow the size of the KV pool.
        sampling = request["sampling_params"] | {"max_new_tokens": parsed.params.max_new_tokens}
        line_fields = {
            "index": index,
            "labels": prompt.labels,
            "request": request | {"sampling_params": sampling},
        }
        lines.append(
            {key: value for key, value in line_fields.items() if value != {}}
            | {"prompt_ids": parsed.prompt}
        )
    flags = {name: getattr(client.ready.args, name) for name in MODEL_FLAGS + RUN_FLAGS}
    header = Header(
        setup, flags, len(lines), digest(line_fields["request"] for line_fields in lines)
    )

    with path.open("a+b") as file:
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
        remaining = iter(lines[kept:])
        with tqdm(desc="Generating", total=len(lines), initial=kept, unit="request") as progress:
            async with aclosing(in_order(client, groups[kept:])) as results:
                async for result in results:
                    answers = [answer_json(answer) for answer in result]
                    file.write(encode(next(remaining) | {"answers": answers}))
                    file.flush()
                    failed += _failures(answers)
                    progress.update()
    return Written(kept, failed)
