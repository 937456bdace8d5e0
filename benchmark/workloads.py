"""What compare_servers.py sends, and how one run of it is timed."""

import asyncio
import json
import math
import random
import time
from typing import Any, NamedTuple

import aiohttp

Lengths = tuple[int, int]  # log-uniform between the two


class Workload(NamedTuple):
    requests: int
    in_flight: int
    own: Lengths  # prompt tokens
    new: Lengths  # with 1, the prompt's tokens are counted instead
    shared: int = 0  # tokens of a common prefix, cached before the clock starts
    all_cached: bool = False  # whole prompts are
    group: int = 1  # requests with the same prompt
    temperature: float = 0.0
    top_p: float = 1.0
    logprob_start: int | None = None
    per_second: float = 0.0  # Poisson arrivals, streamed and timed by latency
    json_every: int = 0  # one request in so many must follow SCHEMA
    turns: int = 1  # each later one sends the prompt and the answer before it, and more
    added: Lengths = (100, 4000)  # tokens that a later turn brings

    def scaled(self, factor: float) -> "Workload":
        def shrunk(size: int) -> int:
            return max(round(size * factor), min(size, 2))

        return self._replace(
            requests=shrunk(self.requests),
            in_flight=shrunk(self.in_flight),
            own=(shrunk(self.own[0]), shrunk(self.own[1])),
            new=(shrunk(self.new[0]), shrunk(self.new[1])),
            shared=shrunk(self.shared),
            added=(shrunk(self.added[0]), shrunk(self.added[1])),
        )


EVEN = {
    "gsm8k": Workload(200, 64, (72, 72), (128, 128), shared=704),  # like a 5-shot GSM8K run
    "single": Workload(1, 1, (128, 128), (256, 256)),
    "rollout": Workload(256, 256, (256, 256), (256, 256), temperature=1.0),
    "prefill": Workload(8, 8, (8192, 8192), (1, 1)),
    "long": Workload(1, 1, (8, 8), (256, 256), shared=16384),
}
NUCLEUS: dict[str, Any] = {"temperature": 0.7, "top_p": 0.95}
TRAFFIC = {
    "chat": Workload(160, 160, (100, 4000), (32, 400), per_second=16, **NUCLEUS),
    "serve": Workload(256, 64, (100, 4000), (32, 400), **NUCLEUS),
    "groups": Workload(128, 128, (200, 800), (128, 1536), group=8, logprob_start=-1, **NUCLEUS),
    "score": Workload(1024, 128, (40, 400), (1, 1), temperature=0.7, logprob_start=0),
    "agents": Workload(16, 16, (4000, 12000), (192, 192), all_cached=True, temperature=0.7),
    "one-4k": Workload(1, 1, (4000, 4000), (384, 384), all_cached=True, temperature=0.7),
    "book": Workload(2, 2, (30000, 30000), (1, 1), temperature=0.7),
    "three": Workload(3, 3, (300, 3000), (200, 200), all_cached=True, temperature=0.7),
    "shared-8k": Workload(
        64, 64, (7000, 9000), (160, 160), all_cached=True, group=32, temperature=0.7
    ),
}
# These need a context of 131,072 tokens.
SESSIONS = {
    "sessions": Workload(16, 16, (20000, 70000), (100, 800), turns=6, **NUCLEUS),
    "one-session": Workload(1, 1, (50000, 50000), (100, 800), turns=6, **NUCLEUS),
    "repository": Workload(2, 2, (100000, 100000), (1, 1), temperature=0.7),
}
HEADLINE = [*EVEN, "serve", "agents", "three", "shared-8k", *SESSIONS]
STRUCTURED = {
    "free": Workload(64, 64, (72, 72), (256, 256), temperature=1.0),
    "json": Workload(64, 64, (72, 72), (256, 256), temperature=1.0, json_every=1),
    "json-half": Workload(64, 64, (72, 72), (256, 256), temperature=1.0, json_every=2),
}
WORKLOADS = EVEN | TRAFFIC | SESSIONS | STRUCTURED
_PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
}
_RECORD = {"properties": _PERSON, "required": list(_PERSON), "additionalProperties": False}
# Too long for any answer to complete, so that every token has a real mask.
SCHEMA = json.dumps({"type": "array", "minItems": 100, "items": {"type": "object", **_RECORD}})


class ServerError(Exception):
    pass


class Job(NamedTuple):
    prompt: list[int]
    new: int
    seed: int = 0
    arrival: float = 0.0
    additions: tuple[list[int], ...] = ()  # for each later turn


class Answer(NamedTuple):
    first: float  # seconds to the first event
    later: float  # and for each token after it
    token_ids: list[int]


def jobs_of(workload: Workload, vocab: int, seed: str) -> list[Job]:
    rng = random.Random(seed)

    def length(lengths: Lengths) -> int:
        return round(math.exp(rng.uniform(math.log(lengths[0]), math.log(lengths[1]))))

    prefix = rng.choices(range(2, vocab), k=workload.shared)
    jobs: list[Job] = []
    arrival = 0.0
    for number in range(workload.requests):
        if number % workload.group == 0:
            prompt = prefix + rng.choices(range(2, vocab), k=length(workload.own))
        if workload.per_second:
            arrival += rng.expovariate(workload.per_second)
        additions = tuple(
            rng.choices(range(2, vocab), k=length(workload.added)) for _ in range(1, workload.turns)
        )
        jobs.append(Job(prompt, length(workload.new), number, arrival, additions))
    return jobs


async def flush(session: aiohttp.ClientSession) -> None:
    for _ in range(50):  # a request may count as running for a moment after its answer
        async with session.post("flush_cache") as reply:
            if reply.status == 200:
                return
            refusal = f"/flush_cache answered {reply.status}: {(await reply.text())[:300]}"
            if reply.status != 400:
                break
        await asyncio.sleep(0.1)
    raise ServerError(refusal)


async def generate(session: aiohttp.ClientSession, workload: Workload, job: Job) -> Answer:
    body: dict[str, Any] = {
        "input_ids": job.prompt,
        "stream": bool(workload.per_second),
        "sampling_params": {
            "max_new_tokens": job.new,
            "temperature": workload.temperature,
            "top_p": workload.top_p,
            "ignore_eos": True,
            "sampling_seed": job.seed,
        },
    }
    if workload.logprob_start is not None:
        body.update(return_logprob=True, logprob_start_len=workload.logprob_start)
    if workload.json_every and job.seed % workload.json_every == 0:
        body["sampling_params"]["json_schema"] = SCHEMA
    sent = time.perf_counter()
    async with session.post("generate", json=body) as reply:
        if reply.status != 200:
            raise ServerError(f"/generate answered {reply.status}: {(await reply.text())[:300]}")
        chunks = [await reply.content.readany()]
        first = time.perf_counter()
        chunks += [chunk async for chunk in reply.content.iter_any()]
    done = time.perf_counter()
    answer = b"".join(chunks)
    if workload.per_second:
        answer = b"{" + answer.rpartition(b"data: {")[2].partition(b"\n")[0]
    fields = json.loads(answer)
    made = fields.get("meta_info", {}).get("completion_tokens")
    if made != job.new:
        raise ServerError(f"asked for {job.new} tokens, got {made}")
    token_ids = fields.get("output_ids", [])[-job.new :]
    if job.additions and len(token_ids) < job.new:
        raise ServerError("the next turn needs the answer's output_ids")
    return Answer(first - sent, (done - first) / max(job.new - 1, 1), token_ids)


def latencies(name: str, answers: list[Answer]) -> dict[str, float]:
    figures = {}
    for kind in ("first", "later"):
        seconds = [getattr(answer, kind) for answer in answers]
        for percent in (50, 99):
            figure = sorted(seconds)[len(seconds) * percent // 100]
            figures[f"{name}-{kind}-p{percent}-ms"] = 1000 * figure
    return figures


async def run(
    session: aiohttp.ClientSession, name: str, workload: Workload, jobs: list[Job]
) -> dict[str, float]:
    """Tokens per second, or latencies where requests arrive at a rate."""
    await flush(session)
    cached = [job.prompt for job in jobs[:: workload.group]] if workload.all_cached else []
    if workload.shared:
        cached.append(jobs[0].prompt[: workload.shared])
    await asyncio.gather(*(generate(session, workload, Job(prompt, 1)) for prompt in cached))
    places = asyncio.Semaphore(workload.in_flight)

    async def ask(job: Job) -> Answer:
        await asyncio.sleep(job.arrival)
        async with places:
            answer = await generate(session, workload, job)
            for addition in job.additions:
                job = job._replace(prompt=job.prompt + answer.token_ids + addition)
                answer = await generate(session, workload, job)
            return answer

    start = time.perf_counter()
    answers = await asyncio.gather(*map(ask, jobs))
    seconds = time.perf_counter() - start
    if workload.per_second:
        return latencies(name, answers)
    counts_prompts = workload.new == (1, 1)
    tokens = sum(len(job.prompt) if counts_prompts else job.new * workload.turns for job in jobs)
    return {name: tokens / seconds}
