"""Checks a transcript against a model, without generating."""

from contextlib import aclosing
from dataclasses import dataclass, field, replace

from tqdm import tqdm

from ...client.weights_digest import UNKNOWN, digest
from ...server.transcripts.header import Header, Json
from ...version import __version__
from ..jsonl import Record
from .format import Transcript, other_keys
from .models import Model, Question

# Equal setups imply equal values of these. Other flags may differ, as a model's path does.
IMPLIED_FLAGS = ("dtype", "device", "attention_backend", "skip_tokenizer_init")


@dataclass
class Verdict:
    mismatches: list[str] = field(default_factory=list)  # between the setups; none is judged then
    faults: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # faults that a note may explain
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # keys of the file
    answers: int = 0  # those found right
    tokens: int = 0


def numerics_advice(header: Header, own_version: object) -> list[str]:
    theirs = header.setup.fingerprint_parts.get("numerics_version")
    if theirs == own_version:
        return []
    return [
        f"The transcript has numerics version {theirs}, and this is version {own_version}. "
        f"Release {header.release} of deepseek-det wrote it, and can check it."
    ]


def _file_fault(header: Header, records: list[Record]) -> str | None:
    """Right answers may still be the wrong set of them."""
    for index, record in enumerate(records):
        if record.value["index"] != index:
            return (
                f"line {record.line}: request {record.value['index']} stands where "
                f"request {index} should"
            )
    if header.requests is None:
        return None
    if len(records) != header.requests:
        advice = (
            "; if its run was stopped, run it again to finish"
            if len(records) < header.requests
            else ""
        )
        return (
            f"the transcript has {len(records)} requests, "
            f"but its header says {header.requests}{advice}"
        )
    if digest(record.value["request"] for record in records) != header.requests_digest:
        return "a request is altered: the requests do not match the header's digest"
    return None


def _check_header(header: Header, own: Header, verdict: Verdict) -> None:
    """Its fingerprint and digests are the verifier's. The rest only describes them."""
    if digest([header.setup.fingerprint_parts]) != digest([own.setup.fingerprint_parts]):
        verdict.faults.append(
            "the header is altered: fingerprint_parts are not those of its fingerprint"
        )
    for name, claimed in header.flags.items():
        if name in own.flags and claimed == own.flags[name]:
            continue
        if name in IMPLIED_FLAGS:
            verdict.faults.append(
                f"the header is altered: flags.{name} is {claimed!r}, not {own.flags[name]!r}"
            )
        else:
            verdict.unchecked.append(f"flags.{name}")
    if header.version > 1 and header.release != __version__:
        verdict.unchecked.append("release")
    verdict.unchecked += header.other_keys


def _take(verdict: Verdict, record: Record, result: Json, is_doubtful: bool) -> None:
    place = f"line {record.line}, request {record.value['index']}"
    if "fault" in result:
        verdict.faults.append(f"{place}: {result['fault']}")
        return
    claims = record.value["answers"]
    for sample, (claim, fault) in enumerate(zip(claims, result["faults"], strict=True)):
        if fault:
            own = f"{place}, sample {sample}" if len(claims) > 1 else place
            (verdict.doubts if is_doubtful else verdict.faults).append(f"{own}: {fault}")
        else:
            verdict.answers += 1
            verdict.tokens += len(claim["output_ids"])


def _recording_notes(judged: list[Record], spanning: int) -> list[str]:
    notes = ["This is a server's recording, which cannot show that its last lines are all there."]
    claims = (claim for record in judged for claim in record.value["answers"])
    if aborted := sum(claim["finish_reason"] == {"type": "abort"} for claim in claims):
        notes.append(f"Answers that were aborted, and are checked as far as they go: {aborted}")
    if spanning:
        notes.append(f"Answers that span a weight update, and are not checked: {spanning}")
    return notes


async def verify(model: Model, transcript: Transcript) -> Verdict:
    header = transcript.header
    records = transcript.records
    own = model.header.setup
    has_chats = any("messages" in record.value["request"] for record in records)
    if mismatches := header.setup.differences(own if has_chats else replace(own, chat=None)):
        advice = numerics_advice(header, own.fingerprint_parts["numerics_version"])
        return Verdict(mismatches + advice)
    verdict = Verdict()
    is_recording = header.is_recording
    judged = records
    if header.weight_updates:
        judged = [record for record in records if not record.value.get("spans_update")]
    if is_recording:
        verdict.notes += _recording_notes(judged, len(records) - len(judged))
    are_weights_unknown = UNKNOWN in (header.setup.weights, own.weights)
    if are_weights_unknown:
        verdict.notes.append(
            "The weights cannot be compared: the transcript's, or this model's, are in no file."
        )
    libraries = {record.value.get("llguidance") or "" for record in judged} - {"", model.llguidance}
    verdict.notes += [
        f"Grammars were compiled by llguidance {version}, and here by {model.llguidance}."
        for version in sorted(libraries)
    ]

    task = {"action": "judge", "version": header.version, "is_recording": is_recording}
    questions = (
        Question(record, task | {"body": record.value}, max(len(record.value["answers"]), 1))
        for record in judged
    )
    async with aclosing(model.in_order(questions)) as results:
        for record in tqdm(judged, "Verifying", unit="request"):
            is_doubtful = are_weights_unknown or record.value.get("llguidance") in libraries
            _take(verdict, record, await anext(results), is_doubtful)
    if fault := _file_fault(header, records):
        verdict.faults.append(fault)
    _check_header(header, model.header, verdict)
    verdict.unchecked += sorted({key for record in records for key in other_keys(record)})
    return verdict
