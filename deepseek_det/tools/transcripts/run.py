"""Writes a transcript.

Lines are appended in order and hold nothing that follows the load, so a run can resume.
"""

import fcntl
import json
import sys
from collections import Counter
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tqdm import tqdm

from ...client.weights_digest import UNKNOWN, digest
from ...server.transcripts.header import CHAT_FLAGS, Header, Json
from ...server.transcripts.lines import encode
from ...server.transcripts.service import GENERATE
from ..jsonl import InputError, Record
from .format import check_line, parse_header
from .models import Model, Question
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


def _resume(
    file: BinaryIO, path: Path, header: Header, lines: list[Json], llguidance: str
) -> Written:
    """Leave the file ending with its last whole line.

    One that belongs to another run is refused, untouched.
    """
    first = file.readline()
    headers = [header] if header.setup.chat else [header, replace(header, version=1)]
    for ours in (encode(item.as_json()) for item in headers):
        if first != ours and ours.startswith(first):  # new, or killed inside the header
            file.write(ours[len(first) :])
            return Written(0, 0)
    theirs = parse_header(_own_record(path, 1, first))
    if differences := theirs.setup.differences(header.setup):
        raise InputError(f"{path} has a {'; '.join(map(str.strip, differences))}")
    if UNKNOWN in (theirs.setup.weights, header.setup.weights):
        raise InputError(f"{path} may have other weights, since no file holds the server's")
    if theirs.requests_digest != header.requests_digest:
        raise InputError(f"{path} answers other prompts, or other sampling parameters")
    kept = 0
    failed = 0
    size = len(first)
    for line in file:
        if not line.endswith(b"\n"):
            break
        record = check_line(_own_record(path, kept + 2, line))
        version = record.value.get("llguidance")
        if version not in (None, llguidance):
            raise record.error(
                f"its grammar was compiled by llguidance {version}, not {llguidance}"
            )
        if kept == len(lines) or not line.startswith(encode(lines[kept]).removesuffix(b"}\n")):
            raise record.error("this is not the line for the next prompt")
        kept = kept + 1
        failed = failed + _failures(record.value["answers"])
        size = size + len(line)
    file.truncate(size)
    return Written(kept, failed)


def _spelled_out(prompt: Prompt, request: Json) -> Json:
    """A row for /generate keeps its own spelling, as in version 1, so that such a file resumes."""
    if prompt.route != GENERATE:
        return request
    settled = {key: request["sampling_params"][key] for key in ("max_new_tokens", "sampling_seed")}
    return prompt.body | {"sampling_params": prompt.body["sampling_params"] | settled}


async def _prepare(model: Model, prompts: list[Prompt]) -> tuple[list[Json], list[Question]]:
    """Each prompt's line without its answers, and what asks for those."""
    lines = []
    questions = []
    counts = Counter[str]()
    repeated = None
    preparing = (
        Question(prompt.record, {"action": "prepare", "route": prompt.route, "body": prompt.body})
        for prompt in prompts
    )
    async with aclosing(model.in_order(preparing)) as results:
        for index, prompt in enumerate(prompts):
            prepared = await anext(results)
            request = _spelled_out(prompt, prepared["line"]["request"])
            # Counted here, in the file's order, so that a server's other clients have no say.
            key = prepared["repeat_key"]
            if key and counts[key] and model.independent_samples:
                request.get("sampling_params", request)["sample_index"] = counts[key]
            elif key and counts[key]:
                repeated = repeated or prompt.record
            counts[key] += prepared["samples"]
            labels = {"labels": prompt.labels} if prompt.labels else {}
            lines.append({"index": index, **labels, **prepared["line"], "request": request})
            task = {"action": "answer", "body": request}
            questions.append(Question(prompt.record, task, prepared["samples"]))
    if repeated:
        print(
            f"The sampled request on {repeated.place} repeats an earlier one, so it gets the same "
            "answer; --independent-samples gives it another",
            file=sys.stderr,
        )
    return lines, questions


def _header(model: Model, lines: list[Json]) -> Header:
    header = replace(
        model.header,
        requests=len(lines),
        requests_digest=digest(line["request"] for line in lines),
        weight_updates=None,
    )
    if any("messages" in line["request"] for line in lines):
        return header
    flags = {name: value for name, value in header.flags.items() if name not in CHAT_FLAGS}
    return replace(header, setup=replace(header.setup, chat=None), flags=flags)


async def run(model: Model, prompts: list[Prompt], path: Path) -> Written:
    """Every prompt is checked before any is answered."""
    lines, questions = await _prepare(model, prompts)
    header = _header(model, lines)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {path}") from None
        file.seek(0)
        try:
            kept, failed = _resume(file, path, header, lines, model.llguidance)
        except InputError as error:
            raise InputError(
                f"cannot resume: {error}. Remove the file, or choose another --output"
            ) from None
        remaining = iter(lines[kept:])
        with tqdm(desc="Generating", total=len(lines), initial=kept, unit="request") as progress:
            async with aclosing(model.in_order(questions[kept:])) as results:
                async for result in results:
                    answers = result["answers"]
                    file.write(encode(next(remaining) | {"answers": answers}))
                    file.flush()
                    failed += _failures(answers)
                    progress.update()
    return Written(kept, failed)
