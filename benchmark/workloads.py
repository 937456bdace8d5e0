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

    def scaled(self, factor: float) -> "Workload":
        def shrunk(size: int) -> int:
            return max(round(size * factor), min(size, 2))

        return self._replace(
            requests=shrunk(self.requests),
            in_flight=shrunk(self.in_flight),
            own=(shrunk(self.own[0]), shrunk(self.own[1])),
            new=(shrunk(self.new[0]), shrunk(self.new[1])),
            shared=shrunk(self.shared),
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
}
STRUCTURED = {
    "free": Workload(64, 64, (72, 72), (256, 256), temperature=1.0),
    "json": Workload(64, 64, (72, 72), (256, 256), temperature=1.0, json_every=1),
    "json-half": Workload(64, 64, (72, 72), (256, 256), temperature=1.0, json_every=2),
}
WORKLOADS = EVEN | TRAFFIC | STRUCTURED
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


class Timing(NamedTuple):
    first: float  # seconds to the first event
    later: float  # and for each token after it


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
        jobs.append(Job(prompt, length(workload.new), number, arrival))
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


async def generate(session: aiohttp.ClientSession, workload: Workload, job: Job) -> Timing:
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
    made = json.loads(answer).get("meta_info", {}).get("completion_tokens")
    if made != job.new:
        raise ServerError(f"asked for {job.new} tokens, got {made}")
    return Timing(first - sent, (done - first) / max(job.new - 1, 1))


def latencies(name: str, timings: list[Timing]) -> dict[str, float]:
    figures = {}
    for kind, seconds in zip(Timing._fields, zip(*timings, strict=True), strict=True):
        for percent in (50, 99):
            figure = sorted(seconds)[len(seconds) * percent // 100]
            figures[f"{name}-{kind}-p{percent}-ms"] = 1000 * figure
    return figures


async def run(
    session: aiohttp.ClientSession, name: str, workload: Workload, jobs: list[Job]
) -> dict[str, float]:
    """Tokens per second, or latencies where requests arrive at a rate."""
    await flush(session)
    cached = [job.prompt for job in jobs] if workload.all_cached else []
    if workload.shared:
        cached.append(jobs[0].prompt[: workload.shared])
    await asyncio.gather(*(generate(session, workload, Job(prompt, 1)) for prompt in cached))
    places = asyncio.Semaphore(workload.in_flight)

    async def ask(job: Job) -> Timing:
        await asyncio.sleep(job.arrival)
        async with places:
            return await generate(session, workload, job)

    start = time.perf_counter()
    timings = await asyncio.gather(*map(ask, jobs))
    seconds = time.perf_counter() - start
    if workload.per_second:
        return latencies(name, timings)
    counts_prompts = workload.new == (1, 1)
    return {name: sum(len(job.prompt) if counts_prompts else job.new for job in jobs) / seconds}
