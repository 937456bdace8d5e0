"""Checks a transcript against the engine, without generating."""

from contextlib import aclosing
from dataclasses import dataclass, field

from tqdm import tqdm

from ...frontend.client import Client
from ...scheduler.request import Request
from ..jsonl import Record
from .batches import in_order, requests_of
from .format import Header, Setup, digest, other_keys
from .replay import first_fault, replay_request, true_answer

# Equal setups imply equal values of these. Other flags may differ, as a model's path does.
IMPLIED_FLAGS = ("dtype", "device", "attention_backend", "skip_tokenizer_init")


@dataclass
class Verdict:
    setup: Setup  # the verifier's
    mismatches: list[str]  # between the setups; with any, no answer is judged
    faults: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # keys of the file
    answers: int = 0  # those found right
    tokens: int = 0


def _record_fault(record: Record, samples: list[Request]) -> str | None:
    if record.value["prompt_ids"] != samples[0].prompt:
        return "prompt_ids are not the tokens of the request's prompt"
    if len(record.value["answers"]) != len(samples):
        return (
            f"there are {len(record.value['answers'])} answers, "
            f"but the request asks for {len(samples)}"
        )
    return None


def _file_fault(header: Header, records: list[Record]) -> str | None:
    """Right answers may still be the wrong set of them."""
    for index, record in enumerate(records):
        if record.value["index"] != index:
            return (
                f"line {record.line}: request {record.value['index']} stands where "
                f"request {index} should"
            )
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


def _check_header(client: Client, header: Header, verdict: Verdict) -> None:
    """Its fingerprint and digests are the verifier's. The rest only describes them."""
    if digest([header.setup.fingerprint_parts]) != digest([verdict.setup.fingerprint_parts]):
        verdict.faults.append(
            "the header is altered: fingerprint_parts are not those of its fingerprint"
        )
    used = dict(client.ready.args)
    for name, claimed in header.flags.items():
        if name in used and claimed == used[name]:
            continue
        if name in IMPLIED_FLAGS:
            verdict.faults.append(
                f"the header is altered: flags.{name} is {claimed!r}, not {used[name]!r}"
            )
        else:
            verdict.unchecked.append(f"flags.{name}")
    verdict.unchecked += header.other_keys


async def verify(client: Client, setup: Setup, header: Header, records: list[Record]) -> Verdict:
    """`setup` is the client's."""
    verdict = Verdict(setup, header.setup.differences(setup))
    if verdict.mismatches:
        return verdict
    faults = []
    claims = []
    for record in records:
        samples = requests_of(client, record, record.value["request"])
        place = f"request {record.value['index']}"
        if fault := _record_fault(record, samples):
            faults.append((record.line, f"{place}: {fault}"))
            continue
        for sample, (parsed, claim) in enumerate(
            zip(samples, record.value["answers"], strict=True)
        ):
            claims.append(
                (
                    record.line,
                    f"{place}, sample {sample}" if len(samples) > 1 else place,
                    parsed,
                    claim,
                )
            )

    replays = (
        [replay_request(parsed, claim, client.ready.vocab_size)] for _, _, parsed, claim in claims
    )
    async with aclosing(in_order(client, replays)) as results:
        for line, place, parsed, claim in tqdm(claims, "Verifying", unit="answer"):
            (replayed,) = await anext(results)
            if fault := first_fault(client, claim, true_answer(client, parsed, replayed)):
                faults.append((line, f"{place}: {fault}"))
            else:
                verdict.answers += 1
                verdict.tokens += len(claim["output_ids"])
    verdict.faults = [
        f"line {line}, {fault}" for line, fault in sorted(faults, key=lambda item: item[0])
    ]
    if fault := _file_fault(header, records):
        verdict.faults.append(fault)
    _check_header(client, header, verdict)
    verdict.unchecked += sorted({key for record in records for key in other_keys(record)})
    return verdict
