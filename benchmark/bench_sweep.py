"""Look for cliffs: decode steps that take longer than a larger step does.

    python benchmark/bench_sweep.py --model-path DeepSeek-V2-Lite --load-format dummy \\
        --enable-deterministic-inference --context-length 32768

Each trial draws a batch size, and each request's length, sampling settings and log-probs. Its
larger twin has one more request, all of the trial's mean length, with the settings in turn.
A trial is also held against its own limit, the time that reading its weights and KV must take.
"""

import argparse
import math
import random
from typing import Any, NamedTuple

from bench_bandwidth import SETTLING_STEPS, bytes_read, decode, picked_shares

from deepseek_det.config.server_args import add_arguments, from_namespace
from deepseek_det.engine.core import Core
from deepseek_det.engine.startup import start_core
from deepseek_det.logs import configure_logging
from deepseek_det.sampling.params import SamplingParams
from deepseek_det.scheduler.request import Request

SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 1.0},
    "top-p": {"temperature": 0.7, "top_p": 0.95},
    "top-k": {"temperature": 1.0, "top_k": 40, "min_p": 0.02},
    "penalty": {"temperature": 1.0, "repetition_penalty": 1.1},
    "log-probs": {"temperature": 1.0, "return_logprob": True, "top_logprobs": 5},
}
SHORTEST = 16
CLIFF = 1.15


class Trial(NamedTuple):
    lengths: list[int]
    settings: list[str]

    def larger(self) -> "Trial":
        count = len(self.lengths) + 1
        mean = math.ceil(sum(self.lengths) / len(self.lengths))
        return Trial([mean] * count, (self.settings * count)[:count])


def random_trial(draw: random.Random, most_requests: int, longest: int) -> Trial:
    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    count = log_uniform(1, most_requests)
    kinds = draw.sample(list(SETTINGS), draw.randint(1, 3))
    lengths = [log_uniform(SHORTEST, longest) for _ in range(count)]
    return Trial(lengths, draw.choices(kinds, k=count))


def requests_of(trial: Trial, core: Core, steps: int) -> list[Request]:
    vocabulary = range(core.pipeline.runner.model.config.vocab_size)
    # The first request decodes for as long as the others' prompts take.
    prefill_steps = sum(trial.lengths) // max(core.args.chunked_prefill_size, 1) + 1
    new = prefill_steps + SETTLING_STEPS + steps + 2
    return [
        Request(
            number,
            random.Random(number).choices(vocabulary, k=length),
            SamplingParams(max_new_tokens=new, seed=number, **SETTINGS[setting]),
        )
        for number, (length, setting) in enumerate(zip(*trial, strict=True))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_arguments(parser)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--most-requests", type=int, default=32)
    parser.add_argument("--longest", type=int, default=8192, help="prompt, in tokens")
    parser.add_argument("--steps", type=int, default=32, help="that are timed")
    parser.add_argument("--bandwidth", type=float, default=3.0, help="the limit, in TB/s")
    options = parser.parse_args()
    if min(options.trials, options.most_requests, options.steps) < 1 or options.longest < SHORTEST:
        parser.error(f"--longest must be at least {SHORTEST}, and the other counts at least 1")
    configure_logging(options.log_level)
    core, _ = start_core(from_namespace(options))
    configure_logging("warning")
    draw = random.Random(options.random_seed)
    steps = options.steps
    ratios = []
    print("| requests | longest | settings | ms | of its limit | of a larger step |")
    print("|--:|--:|---|--:|--:|--:|")
    for _ in range(options.trials):
        trial = random_trial(draw, options.most_requests, options.longest)
        requests = requests_of(trial, core, steps)
        seconds, lengths = decode(core, requests, steps)
        larger_seconds, _ = decode(core, requests_of(trial.larger(), core, steps), steps)
        shares = picked_shares(core, requests, steps)
        read = sum(bytes_read(core.pipeline.runner.model, shares, lengths).values())
        limit = read / (options.bandwidth * 1e12)
        ratios.append(seconds / larger_seconds)
        print(
            f"| {len(requests)} | {max(trial.lengths)} | {', '.join(sorted(set(trial.settings)))} "
            f"| {seconds * 1000:.2f} | {seconds / limit:.2f}× | {ratios[-1]:.2f}× |",
            flush=True,
        )
    cliffs = sum(ratio > CLIFF for ratio in ratios)
    print(f"\nThe worst takes {max(ratios):.2f}× a larger step; {cliffs} take over {CLIFF}×.")


if __name__ == "__main__":
    main()
