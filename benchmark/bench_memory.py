"""Peak GPU memory beyond the weights and the KV pool, for a long prompt and for the log-probs of a whole prompt.

    python benchmark/bench_memory.py --model-path MODEL --load-format dummy --enable-deterministic-inference

reserved   what torch holds for this process, its cache and the graphs' tensors included
allocated  the part of that which is in tensors
card       what the driver reports; it adds the CUDA context and the kernels' code, and every other process on the GPU

As in a server, nothing is given back between the rows.
"""

import argparse
import random
import time

import torch

from deepseek_det.engine.core import Core
from deepseek_det.engine.messages import Job, Update
from deepseek_det.engine.startup import start_core
from deepseek_det.logs import configure_logging
from deepseek_det.server_args import add_arguments, from_namespace
from deepseek_det_kernels.formats import Fp8Weight

NEW_TOKENS = 16


def weight_bytes(core: Core) -> int:
    storages = {}
    for placements in core.runner.model.weights.placements.values():
        for _, target in placements:
            for tensor in (target.values, target.scales) if isinstance(target, Fp8Weight) else (target,):
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(storages.values())


def card_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def peaks(core: Core, jobs: list[Job]) -> tuple[int, int, int]:
    """The most bytes reserved, allocated and in use on the card while the jobs run."""
    torch.cuda.reset_peak_memory_stats()
    events, card = core.step([*jobs]), card_bytes()
    while core.busy:
        events += core.step([])
        card = max(card, card_bytes())
    for event in events:
        if isinstance(event, Update) and event.finish != "length":
            raise SystemExit(f"the request ended with {event.finish}: {event.error}")
    return torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated(), card


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_arguments(parser)
    parser.add_argument("--prompt-length", type=int, default=65536)
    parser.add_argument("--scored-length", type=int, default=32768, help="of the prompt whose log-probs are returned")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    configure_logging(options.log_level)
    core, ready = start_core(from_namespace(options))
    configure_logging("warning")
    try:
        room = min(ready.max_total_tokens, ready.args["context_length"]) - NEW_TOKENS
        if max(options.prompt_length, options.scored_length) > room:
            raise SystemExit(f"the KV pool and the context length leave room for a prompt of only {room} tokens")
        pool, weights = core.runner.pool, weight_bytes(core)
        cache = pool.values[0].untyped_storage().nbytes()
        print(f"Weights {weights / 1e9:.2f} GB, KV pool {cache / 1e9:.2f} GB ({ready.max_total_tokens} slots)")
        print(f"GB beyond those; the page table's {pool.table.nbytes / 1e9:.2f} GB count as beyond\n")
        long, scored = (
            random.Random(seed).choices(range(ready.vocab_size), k=length)
            for seed, length in enumerate((options.prompt_length, options.scored_length))
        )
        cases = {
            "idle": [],
            f"prompt of {len(long)} tokens": [Job(0, long, NEW_TOKENS)],
            f"log-probs of {len(scored)} tokens": [Job(1, scored, NEW_TOKENS, return_logprob=True, logprob_start=0)],
        }
        print("| case | reserved | allocated | card | seconds |\n|---|--:|--:|--:|--:|")
        for name, jobs in cases.items():
            start = time.perf_counter()
            cells = [f"{(peak - weights - cache) / 1e9:.2f}" for peak in peaks(core, jobs)]
            print(f"| {name} | {' | '.join(cells)} | {time.perf_counter() - start:.1f} |", flush=True)
    finally:
        core.close()


if __name__ == "__main__":
    main()
