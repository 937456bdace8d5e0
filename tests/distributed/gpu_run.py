"""One layout's answers on the GPU, as `python -m tests.distributed.gpu_run FOLDER FLAGS FILE`."""

import faulthandler
import json
import sys
import time
from collections import Counter
from pathlib import Path

from deepseek_det.logs import configure_logging
from deepseek_det.runner.forward_batch import PIECEWISE
from deepseek_det.runner.model_runner import ModelRunner
from tests.helpers import random_prompt, small_engine

from .workload import ask, bits

STUCK_SECONDS = 150
# For each attention group. They make it preempt, and leave few graphs to capture.
POOL = 64
CHUNK = 24
RUNNING = 4


def count_passes(passes):
    """Of rank 0, which runs in this process."""
    forward = ModelRunner.forward

    def counted(runner, batch, previous=None):
        key = batch.graph_key
        passes["eager" if not key else "pieces" if key.shape == PIECEWISE else "whole"] += 1
        return forward(runner, batch, previous)

    ModelRunner.forward = counted


def main(folder, flags, answers_path):
    faulthandler.dump_traceback_later(STUCK_SECONDS)
    configure_logging("info")
    groups = flags.get("dp_size", 1)
    sizes = {
        "context_length": 128,
        "max_total_tokens": POOL,
        "chunked_prefill_size": CHUNK * groups,
        "max_running_requests": RUNNING * groups,
    }
    passes = Counter()
    with small_engine(
        folder, "cuda", load_format="dummy", skip_tokenizer_init=True, **sizes | flags
    ) as engine:
        started = time.monotonic()
        count_passes(passes)
        results = ask(engine, 12)
        for seed in range(2):  # one after the other, so that each of two groups is idle once
            sampling = {"max_new_tokens": 4, "ignore_eos": True}
            prompt = random_prompt(30, seed)
            results.append(
                engine.generate(None, sampling, prompt, return_logprob=True, top_logprobs_num=3)
            )
        found = {"fingerprint": engine.fingerprint, "bits": bits(results), "passes": passes}
        Path(answers_path).write_text(json.dumps(found))
        print(f"Answered in {time.monotonic() - started:.1f} s: {passes}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3])
