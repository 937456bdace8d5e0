"""Reads a transcript of any released version."""

from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import ValidationError

from ..config.validation import first_refusal
from ..errors import InputError
from .format import FORMAT, PROMPT_KEYS, VERSION, Header, Line, StoredObject
from .jsonl import CutShort, Record, read_records
from .sharing import restore_shared

Kind = TypeVar("Kind", bound=StoredObject)


class Transcript(NamedTuple):
    path: Path
    header: Header
    lines: list[Line]  # with all that a recording has left out or packed
    records: list[Record]  # where each line is in the file
    is_cut: bool  # whether a recording ends in an unfinished line

    @property
    def has_chats(self) -> bool:
        return any(line.is_chat for line in self.lines)

    @property
    def llguidance_versions(self) -> set[str]:
        return {line.llguidance for line in self.lines if line.llguidance}


def parse(record: Record, kind: type[Kind]) -> Kind:
    try:
        return kind.model_validate(record.value)
    except ValidationError as error:
        refusal = first_refusal(error)
        rule = "is missing" if error.errors()[0]["type"] == "missing" else refusal.rule
        raise record.error(f"{refusal.field} {rule}".strip()) from None


def parse_header(record: Record) -> Header:
    if record.value.get("format") != FORMAT:
        raise record.error("this is not the header of a transcript")
    version = record.value.get("version")
    if isinstance(version, int) and not 1 <= version <= VERSION:
        raise record.error(
            f"the format has version {version}, and this release reads up to {VERSION}; upgrade it"
        )
    return parse(record, Header)


def _spelled_out(line: Line, earlier: dict[int, Line]) -> Line:
    """Fill in what a recording leaves out or packs. Raises ValueError if that cannot be done."""
    line = restore_shared(line, earlier)
    try:
        answers = [answer.unpacked() for answer in line.answers]
    except ValueError:
        raise ValueError("packed_logprobs must be float32 values in base64") from None
    prompt_ids = line.request.get("input_ids") if line.prompt_ids is None else line.prompt_ids
    return line.replace(prompt_ids=prompt_ids, answers=answers)


def _parse_line(record: Record, header: Header, earlier: dict[int, Line]) -> Line:
    line = parse(record, Line)
    if header.is_recording:
        try:
            line = _spelled_out(line, earlier)
        except ValueError as error:
            raise record.error(str(error)) from None
    elif line.same_as or any(answer.logprobs is None for answer in line.answers):
        raise record.error("only a server's recording may leave out log-probs, or have same_as")
    if sum(key in line.request for key in PROMPT_KEYS) != 1:
        raise record.error(f"request must have exactly one of {', '.join(PROMPT_KEYS)}")
    if line.prompt_ids is None:
        raise record.error("prompt_ids is missing")
    return line


def _only_file(folder: Path) -> Path:
    paths = sorted(folder.glob("*.jsonl"))
    if len(paths) != 1:
        advice = f"; name one, such as {paths[-1]}" if paths else ""
        raise InputError(f"{folder} holds {len(paths)} transcripts{advice}")
    return paths[0]


def read_transcript(path: Path) -> Transcript:
    """Read a file, or the one transcript in a folder."""
    path = _only_file(path) if path.is_dir() else path
    found = read_records(path)
    first = next(found, None)
    if first is None:
        raise InputError(f"{path} is empty")
    transcript = Transcript(path, parse_header(first), [], [], is_cut=False)
    by_index: dict[int, Line] = {}
    try:
        for record in found:
            line = _parse_line(record, transcript.header, by_index)
            by_index[line.index] = line
            transcript.lines.append(line)
            transcript.records.append(record._replace(value={}))
    except CutShort:
        if not transcript.header.is_recording:
            raise
        # The server was killed as it wrote, so no client has had the end of that answer.
        return transcript._replace(is_cut=True)
    return transcript
