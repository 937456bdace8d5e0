"""Deterministic mode on a CPU beside transformers' batched `generate`: the same dtype, threads and token counts.

    python benchmark/bench_cpu.py

Prompts have one length, so transformers pads nothing. The two sides take turns, and each one's median is shown.
On a busy machine, threads spin while they wait for each other; the CPU time of --threads 1 is then the figure to trust.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from deepseek_det import Engine
from deepseek_det.test.test_deterministic import positive


def seconds(generate: Callable[[], list[list[int]]], tokens: int) -> tuple[float, float]:
    """Wall time and CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    made = sum(map(len, generate()))
    if made != tokens:
        raise SystemExit(f"asked for {tokens} tokens, got {made}")
    return time.perf_counter() - wall, time.process_time() - cpu


def compare(options: argparse.Namespace, dtype: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(options.model_path, dtype=getattr(torch, dtype))
    rng = random.Random(0)
    prompts = [rng.choices(range(model.config.vocab_size), k=options.input_len) for _ in range(options.requests)]

    def ours(new: int = options.output_len) -> list[list[int]]:
        engine.flush_cache()
        sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        return [answer["output_ids"] for answer in engine.generate(input_ids=prompts, sampling_params=sampling)]

    def theirs(new: int = options.output_len) -> list[list[int]]:
        ids = torch.tensor(prompts)
        settings = {"do_sample": False, "max_new_tokens": new, "eos_token_id": None, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[:, options.input_len :].tolist()

    sides, tokens = {"ours": ours, "transformers": theirs}, options.requests * options.output_len
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    flags = {"device": "cpu", "dtype": dtype, "enable_deterministic_inference": True, "skip_tokenizer_init": True}
    with Engine(options.model_path, **flags) as engine:
        for generate in sides.values():
            generate(2)
        for _ in range(options.repeats):
            for name, generate in sides.items():
                times[name].append(seconds(generate, tokens))
    medians = {name: [statistics.median(kind) for kind in zip(*runs, strict=True)] for name, runs in times.items()}
    their_wall, their_cpu = medians["transformers"]
    for name, (wall, cpu) in medians.items():
        cells = f"{wall:.2f} | {cpu:.2f} | {tokens / wall:.1f} | {their_wall / wall:.2f}× | {their_cpu / cpu:.2f}×"
        print(f"| {dtype} | {name} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtypes", nargs="+", choices=("bfloat16", "float32"), default=["bfloat16", "float32"])
    for flag, default in {"threads": 2, "requests": 16, "input-len": 32, "output-len": 64, "repeats": 3}.items():
        parser.add_argument(f"--{flag}", type=positive, default=default, help="default: %(default)s")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{options.requests} requests, {options.input_len} in, {options.output_len} out, {options.threads} threads\n")
    print("| dtype | side | wall, s | CPU, s | tokens/s | speed by wall | speed by CPU |\n|---|---|" + "--:|" * 5)
    for dtype in options.dtypes:
        compare(options, dtype)


if __name__ == "__main__":
    main()
