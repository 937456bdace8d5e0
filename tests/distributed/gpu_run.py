"""One layout's answers on the GPU, as `python -m tests.distributed.gpu_run FOLDER FLAGS FILE`.

One rank answers each request alone. Several answer them all, under random schedules.
"""

import faulthandler
import json
import random
import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from deepseek_det.config.server_args import ServerArgs
from deepseek_det.distributed.sharded import FEWEST_SHARED
from deepseek_det.engine.startup import start_core
from deepseek_det.logs import configure_logging
from deepseek_det.runner.forward_batch import PIECEWISE
from deepseek_det.runner.model_runner import ModelRunner
from tests.engine.driver import run
from tests.engine.test_schedules import mixed_requests
from tests.helpers import changed, make_request, random_prompt

from .cluster import Leader
from .test_layouts import favouring

STUCK_SECONDS = 150
NEW_TOKENS = 8
LONG_PROMPT = FEWEST_SHARED + 3  # which the ranks share out unevenly
SCHEDULES = 2


def count_passes(passes):
    """Of rank 0, which runs in this process."""
    forward = ModelRunner.forward

    def counted(runner, batch, previous=None):
        key = batch.graph_key
        passes["eager" if not key else "pieces" if key.shape == PIECEWISE else "whole"] += 1
        return forward(runner, batch, previous)

    ModelRunner.forward = counted


def requests_of(has_long_prompt):
    requests = [
        changed(request, max_new_tokens=min(request.params.max_new_tokens, NEW_TOKENS))
        for request in mixed_requests(30, with_experts=False)
        if not request.params.grammar
    ]
    if has_long_prompt:
        prompt = random_prompt(LONG_PROMPT)
        requests.append(make_request(99, prompt, NEW_TOKENS, return_logprob=True))
    return requests


def random_schedules(core, requests, groups):
    for seed in range(SCHEDULES):
        draw = random.Random(seed)
        if groups > 1:
            favouring(core.dp_groups.balancer, draw, groups)
        order = draw.sample(requests, len(requests))
        yield run(Leader([core]), order, [draw.randrange(6) for _ in order])


def main(folder, flags, answers_path):
    faulthandler.dump_traceback_later(STUCK_SECONDS)
    configure_logging("info")
    groups = flags.get("dp_size", 1)
    ranks = flags.get("tp_size", 1)
    requests = requests_of(has_long_prompt=ranks == 1 or ranks > groups)
    longest = max(len(request.prompt) for request in requests)
    settings = {
        "device": "cuda",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_deterministic_inference": True,
        "mem_fraction_static": 0.99,
        # These leave few graphs to capture, and without the long prompt they cause preemption.
        "context_length": longest + 4 * NEW_TOKENS,
        "max_total_tokens": longest + 2 * NEW_TOKENS,
        "chunked_prefill_size": (24 if longest < LONG_PROMPT else longest + 24) * groups,
        "max_running_requests": 4 * groups,
    }
    core, ready = start_core(ServerArgs(folder, **settings | flags))
    started = time.monotonic()
    passes = Counter()
    count_passes(passes)
    with closing(core):
        if ranks == 1:
            runs = [run(core, [request]) for request in requests]
        else:
            runs = list(random_schedules(core, requests, groups))
        outcomes = [(number, asdict(outcome)) for own in runs for number, outcome in own.items()]
        found = {"fingerprint": ready.fingerprint, "outcomes": outcomes, "passes": passes}
        Path(answers_path).write_text(json.dumps(found))
        print(f"{len(runs)} runs in {time.monotonic() - started:.1f} s: {passes}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3])
