"""Time writing a transcript beside verifying it.

Takes the server's flags; loading and hashing are not timed.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

from deepseek_det import StartupError
from deepseek_det.client.client import Client
from deepseek_det.config.server_args import add_arguments, from_namespace
from deepseek_det.engine.calls import FlushCache
from deepseek_det.tools.answerers import local_answerer
from deepseek_det.tools.arguments import positive
from deepseek_det.tools.prompts import read_prompts
from deepseek_det.transcripts.format import encode
from deepseek_det.transcripts.reading import read_transcript
from deepseek_det.transcripts.run import run
from deepseek_det.transcripts.tasks import Answerer
from deepseek_det.transcripts.verify import verify


async def measure(
    answerer: Answerer, client: Client, count: int, prompt_tokens: int, new_tokens: int
) -> tuple[float, float]:
    """Seconds to generate, and to verify, each from an empty cache."""
    rng = random.Random(count)
    sampling = {"temperature": 1.0, "max_new_tokens": new_tokens, "ignore_eos": True}
    rows = [
        {"input_ids": rng.choices(range(client.ready.vocab_size), k=prompt_tokens)}
        for _ in range(count)
    ]
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        transcript = Path(folder, "transcript.jsonl")
        prompts.write_bytes(b"".join(map(encode, rows)))
        await client.call(FlushCache())
        start = time.perf_counter()
        await run(answerer, read_prompts(prompts, defaults=sampling), transcript)
        generating = time.perf_counter() - start
        await client.call(FlushCache())
        start = time.perf_counter()
        verdict = await verify(answerer, read_transcript(transcript))
        verifying = time.perf_counter() - start
    if verdict.faults or verdict.tokens != count * new_tokens:
        raise SystemExit(f"the transcript did not verify: {verdict.faults[:3]}")
    return generating, verifying


async def benchmark(options: argparse.Namespace) -> None:
    lines = [
        "| Requests | Tokens in + out | Generate, s | Verify, s | Verified tokens/s | Speed-up |",
        "|---" * 6 + "|",
    ]
    async with local_answerer(from_namespace(options)) as (answerer, client):
        await measure(answerer, client, 2, options.input_len, 4)  # warm-up
        for count in options.requests:
            generating, verifying = await measure(
                answerer, client, count, options.input_len, options.output_len
            )
            lines.append(
                f"| {count} | {options.input_len} + {options.output_len} | {generating:.2f} | "
                f"{verifying:.2f} "
                f"| {count * options.output_len / verifying:,.0f} | {generating / verifying:.1f}× |"
            )
    print("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--requests", type=positive, nargs="+", default=[1, 16, 128], help="a row for each count"
    )
    parser.add_argument("--input-len", type=positive, default=128)
    parser.add_argument("--output-len", type=positive, default=256)
    add_arguments(parser)
    parser.set_defaults(enable_deterministic_inference=True, log_level="warning")
    try:
        asyncio.run(benchmark(parser.parse_args()))
    except StartupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
