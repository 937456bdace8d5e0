"""One layout's ranks, which time their collectives and then answer with each model in turn.

Rank 0 runs as `python -m deepseek_det.tools.selftest.ranks 0 FLAGS RESULTS FOLDER...`, and starts
the others. It appends a line of JSON to RESULTS for each finding, so a crash loses none.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ...config.server_args import ServerArgs
from ...distributed.connections.rendezvous import Rendezvous
from ...distributed.group import Group
from ...distributed.nccl_settings import confine_if_local
from ...distributed.parallel import Parallel
from ...engine import worker_rank
from ...engine.core import Core
from ...engine.messages import Shutdown, encode
from ...engine.startup import Plan, build_core, make_plan
from ...errors import EngineError, StartupError
from ...logs import configure_logging
from ...sampling.params import SamplingParams
from ...scheduler.request import Request
from ..stepping import all_logprobs

MODULE = "tools.selftest.ranks"
TIMED_BYTES = {"cuda": (2**10, 2**18, 2**24), "cpu": (2**10, 2**18)}
CALLS = 10  # in a row, so that a launch's own time overlaps the collective before it
PROMPT_LENGTHS = (1, 2, 5, 9, 14, 23, 40, 70, 3, 7)


def _timings(parallel: Parallel, device: torch.device) -> Iterator[dict[str, Any]]:
    for size in TIMED_BYTES[device.type]:
        for trial in parallel.trials(size):
            given = trial.given(0)
            seconds = []
            for _ in range(3):
                parallel.barrier()
                started = time.perf_counter()
                for _ in range(CALLS):
                    trial.send(given)
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                seconds.append((time.perf_counter() - started) / CALLS)
            yield {"collective": [trial.kind, trial.ranks, size, statistics.median(seconds)]}


def _requests(vocab_size: int) -> list[Request]:
    """Make greedy and sampled requests that end at different steps, so that the batch varies."""
    draw = random.Random(0)
    return [
        Request(
            number,
            draw.choices(range(2, vocab_size), k=length),
            SamplingParams(
                max_new_tokens=2 + number % 5,
                temperature=float(number % 2),
                return_logprob=True,
                logprob_start=0,
            ),
        )
        for number, length in enumerate(PROMPT_LENGTHS)
    ]


def _answers(core: Core, vocab_size: int) -> list[list[str]]:
    """Return every token of each request, with the exact value of its log-prob."""
    answers = all_logprobs(core, _requests(vocab_size))
    return [[f"{entry.token_id} at {entry.logprob.hex()}" for entry in own] for own in answers]


def _findings(args: ServerArgs, folders: list[str], parallel: Parallel) -> Iterator[dict[str, Any]]:
    for folder in folders:
        own_args = args.replace(model_path=folder)
        parallel.broadcast_bytes(json.dumps(dict(own_args)).encode())
        core, ready = build_core(make_plan(own_args), parallel)
        yield {"model": Path(folder).name, "answers": _answers(core, ready.vocab_size)}
        parallel.broadcast_bytes(encode([Shutdown()]))
        core.pipeline.runner = None  # NCCL cannot close while a graph holds one of its collectives


def _lead(args: ServerArgs, results: Path, folders: list[str]) -> None:
    configure_logging("warning")
    confine_if_local(args)
    device = make_plan(args).device
    parallel = Group(Rendezvous.host(args, MODULE), device) if args.tp_size > 1 else Parallel()
    with results.open("w") as file, closing(parallel):
        for findings in (_timings(parallel, device), _findings(args, folders, parallel)):
            for finding in findings:
                print(json.dumps(finding), file=file, flush=True)


def _follow(plan: Plan, parallel: Parallel) -> None:
    list(_timings(parallel, plan.device))
    while True:  # until rank 0 closes the group, which ends this process
        args = ServerArgs(**json.loads(parallel.broadcast_bytes()))
        worker_rank.follow(make_plan(args, parallel.world.rank), parallel)


def main() -> None:
    rank, flags, *paths = sys.argv[1:]
    if int(rank):
        return worker_rank.main(_follow)
    try:
        _lead(ServerArgs(**json.loads(flags)), Path(paths[0]), paths[1:])
    except (StartupError, EngineError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
