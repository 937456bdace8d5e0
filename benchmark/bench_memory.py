"""Peak GPU memory beyond the weights and KV pool, for a long prompt and for a prompt's log-probs.

    python benchmark/bench_memory.py --model-path MODEL --load-format dummy \\
        --enable-deterministic-inference

reserved   what torch holds for this process, its cache and the graphs' tensors included
allocated  the part of that which is in tensors
card       what the driver reports: also the CUDA context, kernels' code and other processes

As in a server, nothing is given back between the rows.
"""

import argparse
import random
import time

import torch

from deepseek_det.config.server_args import add_arguments, from_namespace
from deepseek_det.engine.core import Core
from deepseek_det.engine.startup import start_core
from deepseek_det.logs import configure_logging
from deepseek_det.sampling.params import SamplingParams
from deepseek_det.scheduler.request import OutputDelta, Request

NEW_TOKENS = 16


def weight_bytes(core: Core) -> int:
    tensors = core.pipeline.runner.model.weights.held_tensors()
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    return sum(storages.values())


def card_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def peaks(core: Core, requests: list[Request]) -> tuple[int, int, int]:
    """The most bytes reserved, allocated and in use on the card while the requests run."""
    torch.cuda.reset_peak_memory_stats()
    events = core.step([*requests])
    card = card_bytes()
    while core.busy:
        events += core.step([])
        card = max(card, card_bytes())
    for event in events:
        if isinstance(event, OutputDelta) and event.finish != "length":
            raise SystemExit(f"the request ended with {event.finish}: {event.error}")
    return torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated(), card


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_arguments(parser)
    parser.add_argument("--prompt-length", type=int, default=65536)
    parser.add_argument(
        "--scored-length",
        type=int,
        default=32768,
        help="of the prompt whose log-probs are returned",
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    configure_logging(options.log_level)
    core, ready = start_core(from_namespace(options))
    configure_logging("warning")
    try:
        room = min(ready.max_total_tokens, ready.args.context_length) - NEW_TOKENS
        if max(options.prompt_length, options.scored_length) > room:
            raise SystemExit(
                f"the KV pool and the context length leave room for a prompt of only {room} tokens"
            )
        pool = core.pipeline.runner.pool
        weights = weight_bytes(core)
        cache = sum(buffer.nbytes for layer in pool.layers for buffer in layer.buffers.values())
        print(
            f"Weights {weights / 1e9:.2f} GB, "
            f"KV pool {cache / 1e9:.2f} GB ({ready.max_total_tokens} slots)"
        )
        print(
            f"GB beyond those; the page table's {pool.table.nbytes / 1e9:.2f} GB count as beyond\n"
        )
        long, scored = (
            random.Random(seed).choices(range(ready.vocab_size), k=length)
            for seed, length in enumerate((options.prompt_length, options.scored_length))
        )
        plain = SamplingParams(max_new_tokens=NEW_TOKENS)
        scoring = SamplingParams(max_new_tokens=NEW_TOKENS, return_logprob=True, logprob_start=0)
        cases = {
            "idle": [],
            f"prompt of {len(long)} tokens": [Request(0, long, plain)],
            f"log-probs of {len(scored)} tokens": [Request(1, scored, scoring)],
        }
        print("| case | reserved | allocated | card | seconds |\n|---|--:|--:|--:|--:|")
        for name, requests in cases.items():
            start = time.perf_counter()
            cells = [f"{(peak - weights - cache) / 1e9:.2f}" for peak in peaks(core, requests)]
            print(
                f"| {name} | {' | '.join(cells)} | {time.perf_counter() - start:.1f} |", flush=True
            )
    finally:
        core.close()


if __name__ == "__main__":
    main()
