"""Checks a transcript against the engine, without generating."""

from contextlib import aclosing
from dataclasses import dataclass, field

from tqdm import tqdm

from ..frontend.client import Client
from ..frontend.parsing import Question
from ..jsonl import Row
from .batches import in_order, questions_of
from .format import Header, Setup, digest
from .replay import first_fault, replay_question, true_answer


@dataclass
class Verdict:
    setup: Setup  # the verifier's
    mismatches: list[str]  # between the setups; with any, no answer is judged
    faults: list[str] = field(default_factory=list)
    answers: int = 0  # those found right
    tokens: int = 0


def _record_fault(row: Row, questions: list[Question]) -> str | None:
    if row.value["prompt_ids"] != questions[0].job.prompt:
        return "prompt_ids are not the tokens of the request's prompt"
    if len(row.value["answers"]) != len(questions):
        return f"there are {len(row.value['answers'])} answers, but the request asks for {len(questions)}"
    return None


def _file_fault(header: Header, rows: list[Row]) -> str | None:
    """Right answers may still be the wrong set of them."""
    for index, row in enumerate(rows):
        if row.value["index"] != index:
            return f"line {row.line}: request {row.value['index']} stands where request {index} should"
    if len(rows) != header.requests:
        advice = "; if its run was stopped, run it again to finish" if len(rows) < header.requests else ""
        return f"the transcript has {len(rows)} requests, but its header says {header.requests}{advice}"
    if digest(row.value["request"] for row in rows) != header.requests_digest:
        return "a request is altered: the requests do not match the header's digest"
    return None


async def verify(client: Client, setup: Setup, header: Header, rows: list[Row]) -> Verdict:
    """`setup` is the client's."""
    verdict = Verdict(setup, header.setup.differences(setup))
    if verdict.mismatches:
        return verdict
    faults, claims = [], []
    for row in rows:
        questions, place = questions_of(client, row, row.value["request"]), f"request {row.value['index']}"
        if fault := _record_fault(row, questions):
            faults.append((row.line, f"{place}: {fault}"))
            continue
        for sample, (question, claim) in enumerate(zip(questions, row.value["answers"], strict=True)):
            claims.append((row.line, f"{place}, sample {sample}" if len(questions) > 1 else place, question, claim))

    replays = ([replay_question(question, claim, client.ready.vocab_size)] for _, _, question, claim in claims)
    async with aclosing(in_order(client, replays)) as results:
        for line, place, question, claim in tqdm(claims, "Verifying", unit="answer"):
            (replayed,) = await anext(results)
            if fault := first_fault(client, claim, true_answer(client, question, replayed)):
                faults.append((line, f"{place}: {fault}"))
            else:
                verdict.answers += 1
                verdict.tokens += len(claim["output_ids"])
    verdict.faults = [f"line {line}, {fault}" for line, fault in sorted(faults, key=lambda item: item[0])]
    if fault := _file_fault(header, rows):
        verdict.faults.append(fault)
    return verdict
