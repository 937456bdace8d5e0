"""The scheduler's CPU time per step as the batch grows, with a long queue behind it and no model.

    python benchmark/bench_scheduler.py

A step is the core's whole loop but for the runner: admitting, scheduling, taking tokens, finishing
and reporting. Answers differ in length and each is replaced in the queue, so requests keep coming
and going. The KV pool is small enough to fill, so the radix cache evicts too. Python's collector is
set as in the server's engine process. The sizes run one after another, as a server holds one queue,
and each one's median round is shown.
"""

import argparse
import gc
import itertools
import random
import time
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import torch

from deepseek_det.cache.cone import LAST_LAYER_ALONE
from deepseek_det.config.server_args import ResolvedArgs
from deepseek_det.distributed.parallel import Parallel
from deepseek_det.distributed.processes import calm_collector
from deepseek_det.engine.core import Core
from deepseek_det.runner.model_runner import Pending
from deepseek_det.sampling.params import SamplingParams
from deepseek_det.sampling.sites import Draws
from deepseek_det.scheduler.batch import Batch, ModelInputs, StepResult
from deepseek_det.scheduler.request import Request
from deepseek_det.tools.arguments import positive
from deepseek_det_kernels.attention.plan import Spans

SHARED = 256
OWN = 64
LONGEST_ANSWER = 256
VOCAB = 100_000


class NoModel:
    """A runner that draws token 0."""

    model = SimpleNamespace(
        parallel=Parallel(),
        device=torch.device("meta"),
        config=SimpleNamespace(vocab_size=VOCAB),
    )
    pool = SimpleNamespace(page=1)
    cone = LAST_LAYER_ALONE
    chunks = 0

    def agree(self, spans: Spans) -> None:
        pass

    def prepare(self, inputs: ModelInputs, graph_key: None) -> None:
        self.chunks += len(inputs.spans.counts)

    def forward(self, batch: None) -> None:
        pass

    def sample(self, batch: Batch, hidden: None, masks: None) -> Pending[StepResult]:
        draws = Draws(batch.sites, np.zeros(batch.sites.size, np.int32))
        return Pending(StepResult([draws], None), None)


def endless_requests() -> Iterator[Request]:
    rng = random.Random(0)
    prefix = rng.choices(range(VOCAB), k=SHARED)
    for number in itertools.count():
        prompt = prefix + rng.choices(range(VOCAB), k=OWN)
        yield Request(number, prompt, SamplingParams(max_new_tokens=rng.randint(1, LONGEST_ANSWER)))


def rounds(running: int, waiting: int, steps: int) -> Iterator[tuple[float, float]]:
    """Seconds and requests per step in each round of `steps`,
    once the first answers have all ended.
    """
    args = ResolvedArgs(
        "none",
        device="cpu",
        dtype="float32",
        context_length=SHARED + OWN + LONGEST_ANSWER,
        attention_backend="torch_native",
        chunked_prefill_size=8192,
        max_running_requests=running,
        mem_fraction_static=1.0,
    )
    runner = NoModel()
    requests = endless_requests()
    core = Core(args, runner, SHARED + running * (OWN + LONGEST_ANSWER))

    def timed_step() -> float:
        arrivals = list(itertools.islice(requests, max(waiting - len(core.scheduler.waiting), 0)))
        start = time.process_time()
        core.step([*arrivals])
        return time.process_time() - start

    for _ in range(LONGEST_ANSWER):
        timed_step()
    while True:
        runner.chunks = 0
        seconds = sum(timed_step() for _ in range(steps))
        yield seconds / steps, runner.chunks / steps


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--running", type=positive, nargs="+", default=[100, 200, 500, 1000])
    parser.add_argument("--waiting", type=positive, default=10_000)
    parser.add_argument("--steps", type=positive, default=200, help="in a round")
    parser.add_argument("--rounds", type=positive, default=9)
    options = parser.parse_args()
    calm_collector()
    print("| running | waiting | mean batch | µs per step | µs per request |\n|" + "--:|" * 5)
    for running in options.running:
        gc.collect()  # the size before
        own = list(
            itertools.islice(rounds(running, options.waiting, options.steps), options.rounds)
        )
        seconds, batch = sorted(own)[len(own) // 2]
        print(
            f"| {running} | {options.waiting} | {batch:.0f} | {seconds * 1e6:.0f} | "
            f"{seconds * 1e6 / batch:.2f} |"
        )


if __name__ == "__main__":
    main()
