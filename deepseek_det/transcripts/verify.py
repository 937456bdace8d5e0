"""Checks a transcript against a model, without generating."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from tqdm import tqdm

from ..client.weights_digest import FROM_MEMORY, are_comparable, digest
from ..version import NUMERICS_VERSION
from .format import VERSION, Header, Json, Line
from .reading import Transcript
from .tasks import Answerer, Described, Judged, Question, Task

# Equal setups imply equal values of these flags. Others may differ, as a model's path does.
IMPLIED_FLAGS = ("dtype", "device", "attention_backend", "skip_tokenizer_init")


@dataclass
class Verdict:
    mismatches: list[str] = field(default_factory=list)  # between the setups; nothing is judged
    faults: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # answers that are not shown right or wrong
    notes: list[str] = field(default_factory=list)
    unchecked_keys: list[str] = field(default_factory=list)
    answers: int = 0  # that were found right
    tokens: int = 0  # in those answers


def other_release(header: Header) -> str | None:
    """Name the release that can check a transcript, if this one cannot."""
    theirs = header.fingerprint_parts.get("numerics_version")
    if (header.version, theirs) == (VERSION, NUMERICS_VERSION):
        return None
    return (
        f"The transcript has numerics version {theirs} and format version {header.version}, and "
        f"this release checks {NUMERICS_VERSION} and {VERSION}. "
        f"Release {header.release} of deepseek-det wrote it, and can check it."
    )


def _file_fault(transcript: Transcript) -> str | None:
    """Check that no request is missing, moved or changed. Right answers may be the wrong set."""
    header = transcript.header
    lines = transcript.lines
    for index, (line, record) in enumerate(zip(lines, transcript.records, strict=True)):
        if line.index != index:
            return f"{record.place}: request {line.index} stands where request {index} should"
    if header.requests is None:
        return None
    if len(lines) != header.requests:
        found = f"the transcript has {len(lines)} requests, but its header says {header.requests}"
        advice = "; if its run was stopped, run it again to finish"
        return found + advice * (len(lines) < header.requests)
    if digest(line.request for line in lines) != header.requests_digest:
        return "a request is altered: the requests do not match the header's digest"
    return None


def _as_on_a_card(flags: Json) -> Json:
    """An emulation's flags, as the GPU with the same bits would have them."""
    if flags.get("emulate_hopper") is not True:
        return flags
    return {name: flags[name] for name in flags if name != "emulate_hopper"} | {"device": "cuda"}


def _check_header(header: Header, own: Header, verdict: Verdict) -> None:
    """Check the keys that only describe a setup, once its digests are known to be equal."""
    if digest([header.fingerprint_parts]) != digest([own.fingerprint_parts]):
        verdict.faults.append(
            "the header is altered: fingerprint_parts are not those of its fingerprint"
        )
    own_flags = _as_on_a_card(own.flags)
    for name, claimed in _as_on_a_card(header.flags).items():
        if name in own_flags and claimed == own_flags[name]:
            continue
        if name in IMPLIED_FLAGS:
            verdict.faults.append(
                f"the header is altered: flags.{name} is {claimed!r}, not {own_flags[name]!r}"
            )
        else:
            verdict.unchecked_keys.append(f"flags.{name}")
    for name in ("release", "weights", "chat"):
        if getattr(header, name) not in (None, getattr(own, name)):
            verdict.unchecked_keys.append(name)
    verdict.unchecked_keys += header.other_keys


def _unchecked_keys(line: Line) -> list[str]:
    labels = [name for name in ("labels", "weight_version") if getattr(line, name) is not None]
    return labels + line.other_keys


def _take(verdict: Verdict, place: str, line: Line, judged: Judged, is_doubtful: bool) -> None:
    if judged.line_fault:
        verdict.faults.append(f"{place}: {judged.line_fault}")
        return
    for sample, (answer, fault) in enumerate(zip(line.answers, judged.faults, strict=True)):
        if fault:
            own = f"{place}, sample {sample}" if len(line.answers) > 1 else place
            (verdict.doubts if is_doubtful else verdict.faults).append(f"{own}: {fault}")
        else:
            verdict.answers += 1
            verdict.tokens += len(answer.output_ids)


def _recording_notes(transcript: Transcript) -> list[str]:
    notes = ["This is a server's recording, which cannot show that its last lines are all there."]
    answers = [answer for line in transcript.lines for answer in line.answers]
    if aborted := sum(answer.is_aborted for answer in answers):
        notes.append(f"Answers that were aborted, and are checked as far as they go: {aborted}")
    if unscored := sum(answer.logprobs is None for answer in answers):
        notes.append(f"Answers without log-probs, whose tokens and text are checked: {unscored}")
    return notes


def _tokens_in(line: Line) -> int:
    prompt = line.prompt_ids or line.request.get("input_ids") or ()
    return len(prompt) + sum(len(answer.output_ids) for answer in line.answers)


async def verify(
    answerer: Answerer, transcript: Transcript, places: Sequence[int] | None = None
) -> Verdict:
    """Check the file as a whole, and the answers of the lines at `places`, or of all lines."""
    header = transcript.header
    own = answerer.described.header
    if header.weights.startswith(FROM_MEMORY):  # a trainer sent them, so no file's digest compares
        task = Task(action="describe", from_memory=True, weight_updates=own.weight_updates)
        own = Described.model_validate(await answerer.ask(task)).header
    if mismatches := header.differences(own if transcript.has_chats else own.replace(chat=None)):
        return Verdict(mismatches)
    verdict = Verdict(notes=_recording_notes(transcript) if header.is_recording else [])
    are_weights_unknown = not are_comparable(header.weights, own.weights)
    if are_weights_unknown:
        verdict.notes.append(
            "The weights cannot be compared: the transcript's, or this model's, are in no file."
        )
    llguidance = answerer.described.llguidance
    other_libraries = transcript.llguidance_versions - {llguidance}
    verdict.notes += [
        f"Grammars were compiled by llguidance {version}, and here by {llguidance}."
        for version in sorted(other_libraries)
    ]

    rows = list(zip(transcript.records, transcript.lines, strict=True))
    if places is not None:
        rows = [rows[place] for place in places]
    task = Task(action="judge", is_recording=header.is_recording)
    questions = (
        Question(record, task.replace(line=line), max(len(line.answers), 1))
        for record, line in rows
    )
    total = sum(_tokens_in(line) for _, line in rows)
    # Answers end together, so only the mean rate since the start says how long the rest will take.
    progress = tqdm(desc="Verifying", total=total, unit="token", smoothing=0)
    async with aclosing(answerer.in_order(questions, Judged)) as results:
        for record, line in rows:
            place = f"{record.place}, request {line.index}"
            # Other weights drew its start, so a difference shows nothing.
            spans_update = bool(header.weight_updates and line.spans_update)
            if spans_update:
                place += ", which spans a weight update"
            is_doubtful = are_weights_unknown or spans_update or line.llguidance in other_libraries
            _take(verdict, place, line, await anext(results), is_doubtful)
            progress.update(_tokens_in(line))
    progress.close()
    if transcript.is_cut:
        verdict.doubts.append("The last line is unfinished, and cannot be read. Remove it.")
    if fault := _file_fault(transcript):
        verdict.faults.append(fault)
    _check_header(header, own, verdict)
    verdict.unchecked_keys += sorted({key for _, line in rows for key in _unchecked_keys(line)})
    return verdict
