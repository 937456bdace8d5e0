"""Check that log-prob bits depend neither on the batch nor on where decoding begins.

    python benchmark/check_batch_invariance.py --model-path FOLDER --load-format dummy \\
        --num-layers 4

With dummy weights, FOLDER needs only config.json. The check runs with the determinism flag, where
it must find no difference, and without, where it must find some: otherwise it would prove nothing.
Exits 1 if either fails.
"""

import argparse
import json
import random
import sys
import time
from typing import Any

import torch

from deepseek_det import Engine
from deepseek_det.config.files import model_folder
from deepseek_det.errors import StartupError
from deepseek_det.models.families import read_config

Scores = list[tuple[int, str]]  # (token, its log-prob's exact digits)
EDGES = (128, 256, 1024)  # of gpt-oss's window, and of key segments


def make_prompts(count: int, longest: int, outputs: int, vocab_size: int) -> list[list[int]]:
    """Lengths are spread evenly on a log scale; some answers cross each edge as they
    are decoded.
    """
    rng = random.Random(0)
    lengths = [
        edge + step
        for edge in EDGES
        for step in (-outputs // 2, -1, 0, 1)
        if 0 < edge + step <= longest
    ]
    lengths = lengths[: count // 2]
    spread = count - len(lengths)
    lengths += [round(longest ** ((index + 1) / spread)) for index in range(spread)]
    rng.shuffle(lengths)
    return [rng.choices(range(vocab_size), k=length) for length in lengths]


def answer(
    engine: Engine, prompts: list[list[int]], given: list[list[int]], outputs: int
) -> list[Scores]:
    """Scores of `outputs` tokens after each prompt.

    The `given` ones are prefilled, and the rest decoded greedily.
    """
    results = engine.generate(
        input_ids=[prompt + start for prompt, start in zip(prompts, given, strict=True)],
        sampling_params=[
            {"temperature": 0, "ignore_eos": True, "max_new_tokens": outputs - len(start)}
            for start in given
        ],
        return_logprob=True,
        logprob_start_len=[len(prompt) - 1 for prompt in prompts],
    )
    metas = [result["meta_info"] for result in results]
    entries = [meta["input_token_logprobs"][1:] + meta["output_token_logprobs"] for meta in metas]
    return [[(token, float(logprob).hex()) for logprob, token, _ in scores] for scores in entries]


def count_differences(label: str, found: list[Scores], expected: list[Scores]) -> int:
    differing = [index for index, scores in enumerate(found) if scores != expected[index]]
    line = f"  {label}: {len(differing)} of {len(found)} answers differ"
    if differing:
        pairs = zip(found[differing[0]], expected[differing[0]], strict=True)
        position, (first, second) = next(
            item for item in enumerate(pairs) if item[1][0] != item[1][1]
        )
        line += f"; first at prompt {differing[0]}, output {position}: {first} against {second}"
    print(line, flush=True)
    return len(differing)


def differences(args: argparse.Namespace, deterministic: bool) -> int:
    overrides = {"num_hidden_layers": args.num_layers} if args.num_layers else {}
    config = read_config(model_folder(args.model_path), overrides)
    outputs = args.output_length
    prompts = make_prompts(args.num_prompts, args.max_prompt_length, outputs, config.vocab_size)
    backend = args.attention_backend or ("triton" if args.device == "cuda" else None)
    flags: dict[str, Any] = {
        "load_format": args.load_format,
        "json_model_override_args": json.dumps(overrides),
        "device": args.device,
        "dtype": args.dtype,
        "attention_backend": backend,
        "enable_deterministic_inference": deterministic,
        "skip_tokenizer_init": True,
        "disable_radix_cache": True,  # so that every comparison computes both sides
        "context_length": args.max_prompt_length + outputs + 1,
        "max_running_requests": len(prompts),
        "max_total_tokens": sum(map(len, prompts)) + 2 * outputs * len(prompts),
    }
    started = time.perf_counter()
    with Engine(args.model_path, **flags) as engine:
        mode = "deterministic" if deterministic else "normal"
        print(
            f"{config.architecture}, {config.layers} layers, {mode}: "
            f"ready in {time.perf_counter() - started:.1f} s"
        )
        alone = [answer(engine, [prompt], [[]], outputs)[0] for prompt in prompts]
        together = answer(engine, prompts, [[] for _ in prompts], outputs)
        given = [
            [token for token, _ in scores[: 1 + index % (outputs - 1)]]
            for index, scores in enumerate(alone)
        ]
        resumed = answer(engine, prompts, given, outputs)
    count = count_differences(f"batch {len(prompts)} against batch 1", together, alone)
    return count + count_differences("partly prefilled against decoded", resumed, alone)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model-path", required=True)
    parser.add_argument("--load-format", default="auto", help="dummy gives seeded random weights")
    parser.add_argument("--num-layers", type=int, help="default: the model's")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--attention-backend", help="default: triton on a GPU")
    parser.add_argument("--num-prompts", type=int, default=128)
    parser.add_argument("--max-prompt-length", type=int, default=2000)
    parser.add_argument("--output-length", type=int, default=16)
    parser.add_argument("--mode", choices=("both", "deterministic", "normal"), default="both")
    args = parser.parse_args()
    if min(args.num_prompts, args.max_prompt_length, args.output_length) < 2:
        parser.error(
            "--num-prompts, --max-prompt-length and --output-length must each be at least 2"
        )

    started = time.perf_counter()
    failures = []
    try:
        if args.mode != "normal" and differences(args, deterministic=True):
            failures.append("deterministic mode differs")
        if args.mode != "deterministic" and not differences(args, deterministic=False):
            failures.append(
                "normal mode shows no difference, so this model and device make too weak a test"
            )
    except StartupError as error:
        parser.error(str(error))
    verdict = f"FAILED: {'; '.join(failures)}" if failures else "PASSED"
    print(f"{verdict} ({time.perf_counter() - started:.1f} s)")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
