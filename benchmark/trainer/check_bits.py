"""Compare the patched trainer's log-probs with the engine's, before and after a step.

python -m benchmark.trainer.check_bits CHECKPOINT --backends fa3 triton
"""

import argparse
import random
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepseek_det import Engine
from deepseek_det_patches import (
    DeepseekV41ForCausalLM,
    merged_weights,
    patch_model,
    token_logprobs,
)
from deepseek_det_patches.trainer.updates import BUCKET_BYTES, buckets

from .common import (
    Parts,
    argument_parser,
    autocast,
    run,
    say,
    send,
    start_engine,
)

MICRO_BATCH = 8


def roll_out(
    engine: Engine, args: argparse.Namespace, vocab: int, temperature: float
) -> tuple[list[list[int]], Tensor]:
    """Whole sequences, and their answers' log-probs.

    Each micro-batch has one answer that crosses --length.
    """
    rng = random.Random(temperature)
    crossing = max(args.length - args.new_tokens // 2, 1)
    lengths = [
        rng.randint(1, args.length // 4) if index % MICRO_BATCH else crossing
        for index in range(args.samples)
    ]
    prompts = [rng.choices(range(vocab), k=length) for length in lengths]
    settings = {"temperature": temperature, "max_new_tokens": args.new_tokens, "ignore_eos": True}
    each = [settings | {"sampling_seed": seed} for seed in range(len(prompts))]
    results = engine.generate(input_ids=prompts, sampling_params=each, return_logprob=True)
    answers = [result["meta_info"]["output_token_logprobs"] for result in results]
    sequences = [
        prompt + [entry[1] for entry in answer]
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return sequences, torch.tensor([[entry[0] for entry in answer] for answer in answers])


def rescore(
    model: Any, sequences: list[list[int]], count: int, temperature: float, packed: bool
) -> Iterator[Tensor]:
    """The log-probs of each sequence's last `count` tokens, a micro-batch at a time."""
    tensor = partial(torch.tensor, device=model.device)
    for start in range(0, len(sequences), MICRO_BATCH):
        some = sequences[start : start + MICRO_BATCH]
        if packed:
            positions = tensor([[position for tokens in some for position in range(len(tokens))]])
            kept = (
                tensor(list(map(len, some))).cumsum(0)[:, None] + tensor(range(-count - 1, -1))
            ).flatten()
            out = model(
                tensor([sum(some, [])]),
                position_ids=positions,
                logits_to_keep=kept,
                use_cache=False,
            )
            logits = out.logits.view(len(some), count, -1)
        else:
            ids = tensor([[-1] * (max(map(len, some)) - len(tokens)) + tokens for tokens in some])
            positions = ((ids >= 0).cumsum(1) - 1).clamp(min=0)
            out = model(
                ids.clamp(min=0),
                (ids >= 0).long(),
                positions,
                logits_to_keep=count + 1,
                use_cache=False,
            )
            logits = out.logits[:, :-1]
        yield token_logprobs(logits, tensor([tokens[-count:] for tokens in some]), temperature)


def check_bits(model: Any, args: argparse.Namespace, backend: str | None) -> bool:
    def differing(
        label: str, sequences: list[list[int]], sampled: Tensor, temperature: float, packed: bool
    ) -> int:
        with torch.no_grad(), autocast(model):
            found = torch.cat(
                list(rescore(model, sequences, args.new_tokens, temperature, packed))
            ).cpu()
        count = int((found.view(torch.int32) != sampled.view(torch.int32)).sum())
        gap = (found - sampled).abs()
        say(
            f"  T={temperature} {label}: {count} of {gap.numel()} differ, "
            f"by at most {gap.max():.3g}"
        )
        return count

    tokens = args.samples * (args.length + args.new_tokens)
    limits = {"max_running_requests": args.samples, "max_total_tokens": tokens}
    with start_engine(args, backend, **limits) as engine:
        with patch_model(model, backend, quantize_like=args.quantize_like) as patch:
            say(f"  fingerprints: engine {engine.fingerprint}, trainer {patch.fingerprint}")
            passed = engine.fingerprint == patch.fingerprint
            for stage in ("", "after a step, "):
                send(engine, buckets(merged_weights(model), BUCKET_BYTES))
                for temperature in (1.0, 0.7):
                    sequences, sampled = roll_out(
                        engine, args, model.config.vocab_size, temperature
                    )
                    for label, packed in (("left-padded", False), ("packed", True)):
                        passed &= not differing(
                            stage + label, sequences, sampled, temperature, packed
                        )
                if not stage:
                    next(
                        rescore(model, sequences, args.new_tokens, temperature, packed=True)
                    ).mean().backward()
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    torch.optim.SGD(model.parameters(), lr=1.0).step()
                    model.zero_grad()
                    passed &= (
                        differing(
                            "stale answers (must differ)", sequences, sampled, temperature, True
                        )
                        > 0
                    )
        if isinstance(model, DeepseekV41ForCausalLM):
            return passed
        return (
            differing("unpatched (must differ)", sequences, sampled, temperature, False) > 0
            and passed
        )


def parse_args() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("--samples", type=int, default=64, help="answers at each temperature")
    parser.add_argument("--new-tokens", type=int, default=160, help="in each answer")
    parser.add_argument("--length", type=int, default=1024, help="that some sequences cross")
    return parser.parse_args()


def plan(model: Any, args: argparse.Namespace) -> Parts:
    return {
        f"trainer against sampler, {backend or 'default'}": partial(
            check_bits, model, args, backend
        )
        for backend in args.backends
    }


if __name__ == "__main__":
    sys.exit(run(parse_args(), plan))
