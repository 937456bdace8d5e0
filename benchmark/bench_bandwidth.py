"""How near a decode step comes to the time that reading its weights and KV must take.

    python benchmark/bench_bandwidth.py --model-path DeepSeek-V3 --load-format dummy \\
        --enable-deterministic-inference \\
        --json-model-override-args '{"num_hidden_layers": 4, "first_k_dense_replace": 1}'

A step must read, once and as they are stored: the layers' weights less the experts that no token
picked, the head, and each request's KV. The picks come from an untimed repeat of the timed steps.
Times are wall time, sampling included.
"""

import argparse
import dataclasses
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepseek_det.config.server_args import add_arguments, from_namespace
from deepseek_det.engine.core import Core
from deepseek_det.engine.messages import Abort
from deepseek_det.engine.startup import start_core
from deepseek_det.layers.cache_spec import BY_SLOT
from deepseek_det.layers.compressed_attention import CompressedAttention
from deepseek_det.layers.decoder import DecoderLayer
from deepseek_det.logs import configure_logging
from deepseek_det.models.model import Model
from deepseek_det.sampling.params import SamplingParams
from deepseek_det.scheduler.request import Request
from deepseek_det_kernels.formats import NgramTable

SETTLING_STEPS = 4


def size(part: Any) -> int:
    """The bytes of all tensors in a part of a model, without Engram's tables."""
    if isinstance(part, Tensor):
        return part.nbytes
    if dataclasses.is_dataclass(part):
        part = tuple(vars(part).values())
    return (
        sum(map(size, part)) if isinstance(part, tuple) and not isinstance(part, NgramTable) else 0
    )


def cache_bytes(layer: DecoderLayer, dtype: torch.dtype, length: float) -> float:
    """What one request's decode reads of a layer's cache."""
    attention = layer.attention
    if not isinstance(attention, CompressedAttention):
        spec = layer.cache_spec(dtype)
        return min(length, spec.window or length) * spec.slot_bytes
    shape = attention.shape
    window, entry, index = (
        sum(buffer.row_bytes for buffer in kind.buffers(dtype, BY_SLOT))
        for kind in attention.formats
    )
    entries = length // attention.ratio if attention.ratio else 0
    scored = entries if attention.selection else 0
    if attention.selection and attention.selection.reads_candidates:
        scored = min(entries, shape.sharing.candidate_blocks * shape.sharing.candidate_block_size)
    if attention.selection or shape.sharing:
        entries = min(entries, shape.index_top_k)
    return min(length, shape.window) * window + entries * entry + scored * index


def decode(
    core: Core, requests: list[Request], steps: int, at_start: Callable[[], None] = lambda: None
) -> tuple[float, list]:
    """Seconds per step once every prompt is in, and the requests' mean lengths over those steps."""
    scheduler = core.scheduler
    table = scheduler.table
    wait = torch.cuda.synchronize if core.args.device == "cuda" else lambda: None
    core.step([*requests])
    while scheduler.waiting or (table.computed < table.prompt_length)[table.running_rows()].any():
        core.step([])
    for _ in range(SETTLING_STEPS):
        core.step([])
    lengths = (table.computed[table.running_rows()] + (steps + 1) / 2).tolist()
    at_start()
    wait()
    start = time.perf_counter()
    for _ in range(steps):
        core.step([])
    wait()
    seconds = (time.perf_counter() - start) / steps
    if len(scheduler.running) < len(requests):
        raise SystemExit(
            f"only {len(scheduler.running)} of {len(requests)} requests ran to the last step"
        )
    core.step([Abort([request.id for request in requests])])
    core.flush_cache()
    return seconds, lengths


def picked_shares(core: Core, requests: list[Request], steps: int) -> list[float]:
    """For each expert layer, the mean share of its experts that a step reads."""
    runner = core.pipeline.runner
    shares = []
    model = runner.model
    graphs = runner.graphs

    def group(ids: Tensor, experts: int) -> Any:
        shares.append(len(ids.unique()) / experts)
        return model.ops.group(ids, experts)

    runner.model = dataclasses.replace(model, ops=dataclasses.replace(model.ops, group=group))
    runner.graphs = None
    decode(core, requests, steps, shares.clear)
    runner.model = model
    runner.graphs = graphs
    layers = len(shares) // steps
    return [sum(shares[layer::layers]) / steps for layer in range(layers)]


def bytes_read(model: Model, shares: list[float], lengths: list[float]) -> dict[str, float]:
    config = model.config
    decoder = model.decoder
    mlps = [
        decoder.layers[index].mlp for index in (config.experts.layers if config.experts else ())
    ]
    stacks = [size(mlp.experts) for mlp in mlps]
    return {
        "experts": sum(stack * share for stack, share in zip(stacks, shares, strict=True)),
        "other weights": size((decoder.layers, decoder.head_input))
        - sum(stacks)
        + len(lengths) * size(decoder.embedding[0]),
        "head": size(decoder.head),
        "KV": sum(cache_bytes(layer, model.dtype, n) for n in lengths for layer in decoder.layers),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_arguments(parser)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--prompt-length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=48, help="that are timed")
    parser.add_argument("--bandwidth", type=float, default=3.0, help="the limit, in TB/s")
    options = parser.parse_args()
    if options.tp_size > 1:
        parser.error("this benchmark measures one GPU; leave --tp-size out")
    configure_logging(options.log_level)
    core, ready = start_core(from_namespace(options))
    configure_logging("warning")
    for batch in options.batches:
        # The first request decodes for as long as the others' prompts take.
        prefill_steps = batch * options.prompt_length // max(ready.args.chunked_prefill_size, 1) + 1
        new = prefill_steps + SETTLING_STEPS + options.steps + 2
        length = options.prompt_length + new
        if batch > ready.args.max_running_requests or length > ready.args.context_length:
            raise SystemExit(
                f"{batch} requests of {length} tokens exceed --max-running-requests or "
                "--context-length"
            )
        if batch * length > ready.max_total_tokens * 15 // 16:
            raise SystemExit(
                f"{batch} requests of {length} tokens do not fit in "
                f"{ready.max_total_tokens} KV slots"
            )
        prompts = [
            random.Random(n).choices(range(ready.vocab_size), k=options.prompt_length)
            for n in range(batch)
        ]
        requests = [
            Request(
                number, prompt, SamplingParams(max_new_tokens=new, temperature=1.0, seed=number)
            )
            for number, prompt in enumerate(prompts)
        ]
        decode(core, requests, options.steps)  # captures every graph that these steps need
        seconds, lengths = decode(core, requests, options.steps)
        print(
            f"batch {batch}: {seconds * 1000:.3f} ms per step, "
            f"{sum(lengths) / batch:.0f} keys each",
            flush=True,
        )
        shares = picked_shares(core, requests, options.steps)
        parts = bytes_read(core.pipeline.runner.model, shares, lengths)
        total = sum(parts.values())
        listed = ", ".join(f"{name} {part / 1e9:.3f}" for name, part in parts.items())
        print(f"  reads {total / 1e9:.3f} GB: {listed}")
        print(
            f"  experts picked, by layer: {', '.join(f'{share:.1%}' for share in shares) or 'none'}"
        )
        speed = total / seconds / 1e12
        print(
            f"  {speed:.2f} TB/s, {speed / options.bandwidth:.1%} of {options.bandwidth} TB/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
