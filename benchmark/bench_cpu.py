"""Deterministic mode on a CPU beside transformers' batched `generate`:
the same dtype, threads and token counts.

    python benchmark/bench_cpu.py

Prompts have one length, so transformers pads nothing. Each side has a process of its own, since two
pools of OpenMP threads in one slow each other. The sides take turns, and each one's median is
shown. On a busy machine, threads spin while they wait for each other; the CPU time of --threads 1
is then the figure to trust.
"""

import argparse
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from deepseek_det.tools.arguments import positive

Generate = Callable[[list[list[int]], int], list[list[int]]]  # (prompts, new tokens) to answers


def ours(model_path: str, dtype: str) -> tuple[Generate, int]:
    from deepseek_det import Engine
    from deepseek_det.config.files import model_folder
    from deepseek_det.models.families import read_config

    engine = Engine(
        model_path,
        device="cpu",
        dtype=dtype,
        enable_deterministic_inference=True,
        skip_tokenizer_init=True,
    )

    def generate(prompts: list[list[int]], new: int) -> list[list[int]]:
        engine.flush_cache()
        sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        return [
            answer["output_ids"]
            for answer in engine.generate(input_ids=prompts, sampling_params=sampling)
        ]

    return generate, read_config(model_folder(model_path)).vocab_size


def theirs(model_path: str, dtype: str) -> tuple[Generate, int]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=getattr(torch, dtype))

    def generate(prompts: list[list[int]], new: int) -> list[list[int]]:
        ids = torch.tensor(prompts)
        settings = {
            "do_sample": False,
            "max_new_tokens": new,
            "eos_token_id": None,
            "pad_token_id": 0,
        }
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[
            :, ids.shape[1] :
        ].tolist()

    return generate, model.config.vocab_size


SIDES = {"ours": ours, "transformers": theirs}


def take_turns(options: argparse.Namespace) -> None:
    """In a side's process: for each count of new tokens on standard input,
    print the wall time and the CPU time.
    """
    import torch

    torch.set_num_threads(options.threads)
    generate, vocab = SIDES[options.side](options.model_path, options.dtypes[0])
    rng = random.Random(0)
    prompts = [rng.choices(range(vocab), k=options.input_len) for _ in range(options.requests)]
    for new in map(int, sys.stdin):
        wall = time.perf_counter()
        cpu = time.process_time()
        if (made := sum(map(len, generate(prompts, new)))) != options.requests * new:
            raise SystemExit(f"asked for {options.requests * new} tokens, got {made}")
        print(time.perf_counter() - wall, time.process_time() - cpu, flush=True)


def turn(side: subprocess.Popen, new: int) -> list[float]:
    print(new, file=side.stdin, flush=True)
    if not (line := side.stdout.readline()):
        raise SystemExit(f"a side stopped with status {side.wait()}")
    return list(map(float, line.split()))


def compare(options: argparse.Namespace, dtype: str) -> None:
    command = [sys.executable, __file__, *sys.argv[1:], "--dtypes", dtype, "--side"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        sides = [stack.enter_context(subprocess.Popen([*command, name], **pipes)) for name in SIDES]
        _, *rounds = [
            [turn(side, new) for side in sides]
            for new in (2, *[options.output_len] * options.repeats)
        ]
    medians = [
        list(map(statistics.median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)
    ]
    their_wall, their_cpu = medians[-1]
    tokens = options.requests * options.output_len
    for name, (wall, cpu) in zip(SIDES, medians, strict=True):
        cells = (
            f"{wall:.2f} | {cpu:.2f} | {tokens / wall:.1f} | {their_wall / wall:.2f}× | "
            f"{their_cpu / cpu:.2f}×"
        )
        print(f"| {dtype} | {name} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--dtypes", nargs="+", choices=("bfloat16", "float32"), default=["bfloat16", "float32"]
    )
    for flag, default in {
        "threads": 2,
        "requests": 16,
        "input-len": 32,
        "output-len": 64,
        "repeats": 3,
    }.items():
        parser.add_argument(
            f"--{flag}", type=positive, default=default, help="default: %(default)s"
        )
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        return take_turns(options)
    print(
        f"{options.requests} requests, {options.input_len} in, {options.output_len} out, "
        f"{options.threads} threads\n"
    )
    print(
        "| dtype | side | wall, s | CPU, s | tokens/s | speed by wall | speed by CPU |\n|---|---|"
        + "--:|" * 5
    )
    for dtype in options.dtypes:
        compare(options, dtype)


if __name__ == "__main__":
    main()
