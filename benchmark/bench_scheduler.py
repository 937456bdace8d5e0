"""The scheduler's CPU time per step as the batch grows, with a long queue behind it and no model.

    python benchmark/bench_scheduler.py

A step is the core's whole loop but for the runner: admitting, scheduling, taking tokens, finishing and reporting.
Answers differ in length and each is replaced in the queue, so requests keep coming and going. The KV pool is small
enough to fill, so the radix cache evicts too. Python's collector is set as in the server's engine process.
The sizes run one after another, as a server holds one queue, and each one's median round is shown.
"""

import argparse
import gc
import itertools
import random
import time
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from deepseek_det.engine.core import Core
from deepseek_det.engine.messages import Job
from deepseek_det.engine.processes import calm_collector
from deepseek_det.engine.request import Batch
from deepseek_det.engine.runner import Launched
from deepseek_det.engine.sampler import Row, Sampled
from deepseek_det.server_args import ServerArgs
from deepseek_det.test.test_deterministic import positive

SHARED, OWN, LONGEST_ANSWER, VOCAB = 256, 64, 256, 100_000


class NoModel:
    """A runner that draws token 0, and counts its own time so that it can be left out."""

    def __init__(self) -> None:
        self.model, self.seconds, self.chunks = SimpleNamespace(), 0.0, 0

    def launch(self, batch: Batch) -> Launched:
        start = time.process_time()
        rows = [Row(chunk.request, position + 1) for chunk in batch.chunks for position in chunk.logits]
        sampled = Sampled(rows, torch.zeros(len(rows), dtype=torch.int32), None, None, 0)
        self.seconds += time.process_time() - start
        self.chunks += len(batch.chunks)
        return Launched(batch, [sampled], [], False, None)


def endless_jobs() -> Iterator[Job]:
    rng = random.Random(0)
    prefix = rng.choices(range(VOCAB), k=SHARED)
    for number in itertools.count():
        yield Job(number, prefix + rng.choices(range(VOCAB), k=OWN), rng.randint(1, LONGEST_ANSWER))


def rounds(running: int, waiting: int, steps: int) -> Iterator[tuple[float, float]]:
    """Seconds and requests per step in each round of `steps`, once the first answers have all ended."""
    args = ServerArgs("none", max_running_requests=running, chunked_prefill_size=8192)
    runner, jobs = NoModel(), endless_jobs()
    core = Core(args, runner, SHARED + running * (OWN + LONGEST_ANSWER))

    def timed_step() -> float:
        arrivals = list(itertools.islice(jobs, max(waiting - len(core.scheduler.waiting), 0)))
        start = time.process_time()
        core.step([*arrivals])
        return time.process_time() - start

    for _ in range(LONGEST_ANSWER):
        timed_step()
    while True:
        runner.seconds, runner.chunks = 0.0, 0
        seconds = sum(timed_step() for _ in range(steps))
        yield (seconds - runner.seconds) / steps, runner.chunks / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--running", type=positive, nargs="+", default=[100, 200, 500, 1000])
    parser.add_argument("--waiting", type=positive, default=10_000)
    parser.add_argument("--steps", type=positive, default=200, help="in a round")
    parser.add_argument("--rounds", type=positive, default=9)
    options = parser.parse_args()
    calm_collector()
    print("| running | waiting | mean batch | µs per step | µs per request |\n|" + "--:|" * 5)
    for running in options.running:
        gc.collect()  # the size before
        own = list(itertools.islice(rounds(running, options.waiting, options.steps), options.rounds))
        seconds, batch = sorted(own)[len(own) // 2]
        print(f"| {running} | {options.waiting} | {batch:.0f} | {seconds * 1e6:.0f} | {seconds * 1e6 / batch:.2f} |")


if __name__ == "__main__":
    main()
