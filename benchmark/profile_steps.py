"""Where a step's time goes on the GPU, kernel by kernel, for the shapes of the benchmark workloads.

    python benchmark/profile_steps.py --model-path MODEL --load-format dummy \\
        --enable-deterministic-inference

Kernels overlap, as one may start early and wait for the one before it. Each moment is charged to
the running kernel that started first, so the rows add up to the whole step.
"""

import argparse
import itertools
import random
import time
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from deepseek_det.config.server_args import add_arguments, from_namespace
from deepseek_det.engine.core import Core
from deepseek_det.engine.messages import Abort
from deepseek_det.engine.startup import start_core
from deepseek_det.logs import configure_logging
from deepseek_det.sampling.params import SamplingParams
from deepseek_det.scheduler.request import Request

# name: (requests, shared prefix, own tokens, temperature);
# prefill is timed on prompts, the others on decode steps
WORKLOADS = {
    "single": (1, 0, 240, 0.0),
    "gsm8k": (64, 704, 120, 0.0),
    "rollout": (256, 0, 370, 1.0),
    "long": (1, 16384, 100, 0.0),
    "one-4k": (1, 0, 4100, 0.7),
    "agents": (16, 0, 7000, 0.7),
    "shared-8k": (64, 8000, 0, 0.7),
    "groups": (128, 0, 800, 0.7),
    "prefill": (7, 0, 8192, 0.0),
}


def run_steps(core: Core, steps: int) -> float:
    """Milliseconds per step."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        core.step([])
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / steps


def charges(spans: list[tuple[float, float, str]]) -> tuple[Counter[str], Counter[str]]:
    """The time and the calls of each kernel, from every call's start, end and name."""
    spans = sorted(spans)
    times: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    covered = spans[0][1]
    for (_, _, before), (start, end, kernel) in itertools.pairwise(spans):
        name = f"{kernel[:36]} after {before[:20]}"  # a kernel has several roles in a layer
        times["idle"] += max(start - covered, 0)
        times[name] += max(end - max(start, covered), 0)
        calls[name] += 1
        covered = max(covered, end)
    return times, calls


def kernel_table(core: Core, steps: int, rows: int) -> list[str]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run_steps(core, steps)
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    times, calls = charges([(own.time_range.start, own.time_range.end, own.name) for own in events])
    return [
        f"  {total / steps:9.0f} us = {calls[name] / steps:4.0f} x "
        f"{total / (calls[name] or steps):7.1f}  {name}"
        for name, total in times.most_common(rows)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rows", type=int, default=18, help="of each table")
    options = parser.parse_args()
    ids = itertools.count()
    configure_logging("info")
    core, ready = start_core(from_namespace(options))
    configure_logging("warning")
    for name in options.only:
        count, shared, own, temperature = WORKLOADS[name]
        prefix = random.choices(range(ready.vocab_size), k=shared)
        is_prefill = name == "prefill"
        prompts = [prefix + random.choices(range(ready.vocab_size), k=own) for _ in range(count)]
        requests = [
            Request(
                number,
                prompt,
                SamplingParams(
                    max_new_tokens=1 if is_prefill else 500, temperature=temperature, seed=number
                ),
            )
            for prompt, number in zip(prompts, ids, strict=False)
        ]
        core.step([*requests])
        run_steps(core, 1 if is_prefill else (shared + count * own) // 8000 + 6)
        step = run_steps(core, 3 if is_prefill else 24)
        print(
            f"{name}: {step:.3f} ms per step, "
            f"{(own if is_prefill else count) / step * 1000:.0f} tokens/s",
            flush=True,
        )
        print(*kernel_table(core, 2 if is_prefill else 6, options.rows), sep="\n", flush=True)
        core.step([Abort([request.id for request in requests])])
        run_steps(core, 2)


if __name__ == "__main__":
    main()
