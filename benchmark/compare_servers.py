"""Time servers that speak SGLang's /generate in tokens per second.

The default is five workloads of even lengths. --traffic gives nine uneven ones, of which `chat` is
timed in milliseconds, and --headline the twelve of the README's chart.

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
from pathlib import Path

import aiohttp
from chart import Results, baseline_first, describe, figures_of, read_results
from workloads import EVEN, HEADLINE, TRAFFIC, WORKLOADS, ServerError, jobs_of, run


async def measure(url: str, name: str, options: argparse.Namespace) -> dict[str, float]:
    workload = WORKLOADS[name].scaled(options.scale)
    connector = aiohttp.TCPConnector(limit=0)
    headers = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}
    timeout = aiohttp.ClientTimeout(total=options.timeout)
    async with aiohttp.ClientSession(
        url, connector=connector, headers=headers, timeout=timeout
    ) as session:
        await run(session, name, workload, jobs_of(workload, options.vocab, f"{name} warm-up"))
        figures = await run(session, name, workload, jobs_of(workload, options.vocab, name))
    return {key: float(f"{figure:.6g}") for key, figure in figures.items()}


def table(results: Results) -> str:
    rows = [["tokens/s", *results], ["---"] + ["--:"] * len(results)]
    rows += [
        [name, *(describe(results, label, name) for label in results)]
        for name in figures_of(results)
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
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(EVEN))
    parser.add_argument("--traffic", dest="only", action="store_const", const=list(TRAFFIC))
    parser.add_argument("--headline", dest="only", action="store_const", const=HEADLINE)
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
                figures = asyncio.run(measure(url, name, options))
            except (ServerError, aiohttp.ClientError, TimeoutError, ValueError) as error:
                failures.append(f"{label}, {name}")
                print(f"{label}, {name}: failed: {str(error) or type(error).__name__}", flush=True)
                continue
            for key, figure in figures.items():
                unit = " tokens/s" if key == name else ""
                print(f"{label}, {key}: {figure:,.1f}{unit}", flush=True)
            results.setdefault(label, {}).update(figures)
            if options.json:
                record(options.json, json.dumps({"label": label, **figures}) + "\n")
    print("\n" + table(baseline_first(results, options.baseline)))
    if failures:
        raise SystemExit(f"failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
