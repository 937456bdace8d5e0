"""Time servers that speak SGLang's /generate on five workloads, in tokens per second.

    python benchmark/compare_servers.py sglang=http://127.0.0.1:30001 \\
        ours=http://127.0.0.1:30000 --json results.jsonl

Figures are added to the --json file as they come, and the table shows all that it holds. So servers
that do not fit on one GPU together can be run in turn, and files can be joined with cat. chart.py
draws them.

Prompts are random token ids and output lengths are fixed, so every server does the same work. Each
workload runs once to warm up, and is then timed on fresh prompts. Every run starts by flushing the
server's cache.
"""

import argparse
import asyncio
import json
import random
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
from chart import Results, baseline_first, describe, read_results, workloads_of


class Workload(NamedTuple):
    requests: int
    in_flight: int
    shared: int  # tokens of a common prefix, cached before the clock starts
    own: int
    new: int  # with 1, the prompt's tokens are counted instead
    temperature: float = 0.0

    def scaled(self, factor: float) -> "Workload":
        requests, in_flight, shared, own, new = (
            size and max(round(size * factor), min(size, 2)) for size in self[:5]
        )
        return Workload(requests, in_flight, shared, own, new, self.temperature)


WORKLOADS = {
    "gsm8k": Workload(200, 64, 704, 72, 128),  # the shape of a 5-shot GSM8K run
    "single": Workload(1, 1, 0, 128, 256),
    "rollout": Workload(256, 256, 0, 256, 256, temperature=1.0),
    "prefill": Workload(8, 8, 0, 8192, 1),
    "long": Workload(1, 1, 16384, 8, 256),
}


class ServerError(Exception):
    pass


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


async def generate(
    session: aiohttp.ClientSession, ids: list[int], new: int, temperature: float = 0.0
) -> None:
    sampling = {
        "max_new_tokens": new,
        "temperature": temperature,
        "ignore_eos": True,
        "sampling_seed": ids[-1],
    }
    async with session.post(
        "generate", json={"input_ids": ids, "sampling_params": sampling}
    ) as reply:
        if reply.status != 200:
            raise ServerError(f"/generate answered {reply.status}: {(await reply.text())[:300]}")
        made = (await reply.json()).get("meta_info", {}).get("completion_tokens")
    if made != new:
        raise ServerError(f"asked for {new} tokens, got {made}")


async def speed(session: aiohttp.ClientSession, workload: Workload, vocab: int, seed: str) -> float:
    rng = random.Random(seed)
    places = asyncio.Semaphore(workload.in_flight)
    prefix = rng.choices(range(2, vocab), k=workload.shared)
    prompts = [
        prefix + rng.choices(range(2, vocab), k=workload.own) for _ in range(workload.requests)
    ]
    await flush(session)
    if prefix:
        await generate(session, prefix, 1)

    async def ask(ids: list[int]) -> None:
        async with places:
            await generate(session, ids, workload.new, workload.temperature)

    start = time.perf_counter()
    await asyncio.gather(*map(ask, prompts))
    return (
        workload.requests
        * (workload.own if workload.new == 1 else workload.new)
        / (time.perf_counter() - start)
    )


async def measure(url: str, name: str, options: argparse.Namespace) -> float:
    workload = WORKLOADS[name].scaled(options.scale)
    connector = aiohttp.TCPConnector(limit=0)
    headers = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}
    timeout = aiohttp.ClientTimeout(total=options.timeout)
    async with aiohttp.ClientSession(
        url, connector=connector, headers=headers, timeout=timeout
    ) as session:
        await speed(session, workload, options.vocab, f"{name} warm-up")
        return await speed(session, workload, options.vocab, name)


def table(results: Results) -> str:
    rows = [["tokens/s", *results], ["---"] + ["--:"] * len(results)]
    rows += [
        [name, *(describe(results, label, name) for label in results)]
        for name in workloads_of(results)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def server(argument: str) -> tuple[str, str]:
    label, _, url = argument.partition("=")
    if not (label and label.isprintable() and url.startswith(("http://", "https://"))):
        raise argparse.ArgumentTypeError(
            f"{argument!r} is not NAME=URL, such as ours=http://127.0.0.1:30000"
        )
    return label, url.rstrip("/") + "/"


def record(path: Path, text: str) -> None:
    try:
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            file.write((text if file.read() in (b"", b"\n") else "\n" + text).encode())
    except OSError as error:
        raise SystemExit(f"cannot write {path}: {error.strerror}") from error


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "servers",
        type=server,
        nargs="*",
        metavar="NAME=URL",
        help="none: just show the --json file",
    )
    parser.add_argument("--json", type=Path, help="the results file to add to")
    parser.add_argument(
        "--baseline", help="the name that the others are compared with; default: the first"
    )
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--vocab",
        type=int,
        default=102400,
        help="token ids stay below this; default: DeepSeek-V2's",
    )
    parser.add_argument(
        "--scale", type=float, default=1.0, help="shrinks every count and length, for a trial"
    )
    parser.add_argument("--api-key")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one request")
    options = parser.parse_args()
    if options.vocab < 3 or not 0 < options.scale <= 1:
        parser.error("--vocab must be at least 3, and --scale above 0 and at most 1")
    if len(dict(options.servers)) < len(options.servers):
        parser.error("two servers have the same name")
    if options.json and options.servers:
        record(options.json, "")  # fail now, not after the first workload
    results = read_results([options.json] if options.json else [])
    failures = []
    for label, url in options.servers:
        for name in options.only:
            try:
                figure = float(f"{asyncio.run(measure(url, name, options)):.6g}")
            except (ServerError, aiohttp.ClientError, TimeoutError, ValueError) as error:
                failures.append(f"{label}, {name}")
                print(f"{label}, {name}: failed: {str(error) or type(error).__name__}", flush=True)
                continue
            print(f"{label}, {name}: {figure:,.1f} tokens/s", flush=True)
            results.setdefault(label, {})[name] = figure
            if options.json:
                record(options.json, json.dumps({"label": label, name: figure}) + "\n")
    print("\n" + table(baseline_first(results, options.baseline)))
    if failures:
        raise SystemExit(f"failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
