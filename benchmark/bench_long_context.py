"""A lone request's prefill and decode, by the length of its context.

    python benchmark/bench_long_context.py --model-path DeepSeek-V3.2 --load-format dummy \\
        --enable-deterministic-inference --max-total-tokens 140000 \\
        --json-model-override-args '{"num_hidden_layers": 4, "first_k_dense_replace": 1}'
"""

import argparse
import random
import time

import torch
from profile_steps import kernel_table, run_steps

from deepseek_det.cache.cone import LAST_LAYER_ALONE
from deepseek_det.config.server_args import add_arguments, from_namespace
from deepseek_det.engine.core import Core
from deepseek_det.engine.messages import Abort
from deepseek_det.engine.startup import start_core
from deepseek_det.logs import configure_logging
from deepseek_det.sampling.params import SamplingParams
from deepseek_det.scheduler.request import Request

DECODE_STEPS = 48


def prefill(core: Core, prompt: list[int]) -> float:
    """Seconds until the prompt is in. The request is left running."""
    table = core.scheduler.table
    start = time.perf_counter()
    core.step([Request(0, prompt, SamplingParams(max_new_tokens=2 * DECODE_STEPS))])
    while (table.computed < table.prompt_length)[table.running_rows()].any():
        core.step([])
    torch.cuda.synchronize()
    return time.perf_counter() - start


def clear(core: Core) -> None:
    core.step([Abort([0])])
    run_steps(core, 2)
    core.flush_cache()


def prefill_without_cone(core: Core, slots: int, prompt: list[int]) -> float:
    """Seconds for the prompt if all its tokens pass every layer but the last."""
    runner = core.pipeline.runner
    cone = runner.cone
    runner.cone = LAST_LAYER_ALONE
    other = Core(core.args, runner, slots)
    runner.cone = cone
    for _ in range(2):
        seconds = prefill(other, prompt)
        clear(other)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_arguments(parser)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 65536])
    parser.add_argument("--rows", type=int, default=0, help="of a table of the decode's kernels")
    options = parser.parse_args()
    configure_logging(options.log_level)
    core, ready = start_core(from_namespace(options))
    configure_logging("warning")
    for length in options.lengths:
        prompt = random.Random(length).choices(range(ready.vocab_size), k=length)
        prefill(core, prompt)  # so that the allocator has its blocks
        clear(core)
        seconds = prefill(core, prompt)
        run_steps(core, 4)
        step = run_steps(core, DECODE_STEPS)
        print(
            f"{length} tokens: prefill {seconds:.3f} s, {length / seconds:.0f} tokens/s; "
            f"decode {step:.3f} ms per step",
            flush=True,
        )
        if options.rows:
            print(*kernel_table(core, 6, options.rows), sep="\n", flush=True)
        clear(core)
        if core.pipeline.runner.cone.length:
            whole = prefill_without_cone(core, ready.max_total_tokens, prompt)
            print(f"  that is {seconds / whole:.1%} of {whole:.3f} s without the cone", flush=True)


if __name__ == "__main__":
    main()
