"""Speculative against plain decoding on one loaded model, with the acceptance rate set by hand.

    python benchmark/bench_speculation.py --model-path V2_LITE --load-format dummy \\
        --json-model-override-args '{"num_nextn_predict_layers": 1}' \\
        --enable-deterministic-inference --speculative-algorithm EAGLE --speculative-num-steps 1

Random weights predict nothing. So the drafter does all its work, and its drafts are then replaced
with the plain run's tokens, or with wrong ones. DSpark's confidences are set to the rate.
The core runs in this process, without HTTP.
"""

import argparse
import random
import time
from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from workloads import EVEN, Workload, jobs_of

from deepseek_det.config.server_args import ResolvedArgs, add_arguments, from_namespace
from deepseek_det.distributed.processes import calm_collector
from deepseek_det.engine.core import Core
from deepseek_det.engine.startup import start_core
from deepseek_det.runner.model_runner import ModelRunner
from deepseek_det.sampling.params import SamplingParams
from deepseek_det.scheduler.batch import Drafts
from deepseek_det.scheduler.request import OutputDelta, Request
from deepseek_det.speculation.drafter import Drafter
from deepseek_det.speculation.dspark import DsparkDrafter


class Run(NamedTuple):
    speed: float
    answers: dict[int, list[int]]
    accepted: int
    proposed: int


def serve(core: Core, requests: list[Request], workload: Workload) -> Run:
    core.flush_cache()
    if workload.shared:
        prefix = requests[0].prompt[: workload.shared]
        core.step([Request(0, prefix, SamplingParams(max_new_tokens=0))])
        while core.busy:
            core.step([])
    waiting = deque(requests)
    ended: list[OutputDelta] = []
    start = time.perf_counter()
    while waiting or core.busy:
        room = workload.in_flight - (len(requests) - len(waiting) - len(ended))
        events = core.step([waiting.popleft() for _ in range(min(room, len(waiting)))])
        ended += [event for event in events if isinstance(event, OutputDelta)]
    seconds = time.perf_counter() - start
    return Run(
        speed=sum(len(delta.token_ids) for delta in ended) / seconds,
        answers={delta.id: delta.token_ids for delta in ended},
        accepted=sum(delta.accepted_drafts for delta in ended),
        proposed=sum(delta.proposed_drafts for delta in ended),
    )


def set_acceptance(drafter: Drafter, answers: dict[int, list[int]], rate: float) -> None:
    propose = drafter.propose
    table = drafter.table
    draw = random.Random(0)

    def replaced(runner: ModelRunner, rows: np.ndarray, room: np.ndarray) -> Drafts:
        drafts = propose(runner, rows, room)
        token_ids = []
        for row, count in zip(rows.tolist(), drafts.counts.tolist(), strict=True):
            request = table.sequences[row].request
            coming = answers[request.id][table.length[row] - len(request.prompt) :][:count]
            token_ids += [token if draw.random() < rate else token ^ 1 for token in coming]
        return Drafts(drafts.counts, np.array(token_ids, int))

    drafter.propose = replaced
    if isinstance(drafter, DsparkDrafter):
        guess = drafter.guess

        def calibrated(*arguments: Any) -> tuple[np.ndarray, np.ndarray]:
            token_ids, confidences = guess(*arguments)
            return token_ids, np.full_like(confidences, rate)

        drafter.guess = calibrated


def compare(
    args: ResolvedArgs, runner: ModelRunner, slots: int, workload: Workload, rates: list[float]
) -> None:
    jobs = jobs_of(workload, runner.model.config.vocab_size, "speculation")
    params = SamplingParams(max_new_tokens=0, temperature=workload.temperature)
    requests = [
        Request(number, job.prompt, replace(params, max_new_tokens=job.new, seed=job.seed))
        for number, job in enumerate(jobs, 1)
    ]
    plain_core = Core(args.replace(speculative_algorithm=None), runner, slots)
    serve(plain_core, requests[: workload.in_flight], workload)
    plain = serve(plain_core, requests, workload)
    print(f"  plain: {plain.speed:.0f} tokens/s", flush=True)
    for rate in rates:
        core = Core(args, runner, slots)
        if core.pipeline.speculator:
            set_acceptance(core.pipeline.speculator.drafter, plain.answers, rate)
        serve(core, requests[: workload.in_flight], workload)
        run = serve(core, requests, workload)
        if args.enable_deterministic_inference and run.answers != plain.answers:
            raise SystemExit("speculation changed an answer")
        print(
            f"  acceptance {rate}: {run.speed:.0f} tokens/s, {run.speed / plain.speed:.2f} x; "
            f"{run.accepted} of {run.proposed} drafts accepted",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=EVEN, default=["single", "gsm8k"])
    parser.add_argument("--acceptance", type=float, nargs="+", default=[0.85, 0.0])
    parser.add_argument("--scale", type=float, default=1.0, help="of the workloads' sizes")
    options = parser.parse_args()
    if not options.speculative_algorithm:
        parser.error("give --speculative-algorithm")
    core, ready = start_core(from_namespace(options))
    calm_collector()
    runner = core.pipeline.runner
    for name in options.only:
        print(name, flush=True)

        workload = EVEN[name].scaled(options.scale)
        compare(ready.args, runner, ready.max_total_tokens, workload, options.acceptance)


if __name__ == "__main__":
    main()
