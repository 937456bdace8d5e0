"""From TRL's settings to requests, and from their answers to tokens and log-probs."""

import hashlib
from typing import Any, NamedTuple

from .samplers import Sampler


class Rollouts(NamedTuple):
    token_ids: list[list[int]]
    logprobs: list[list[float]]


def sampling_params(args: Any, stop_token_ids: list[int]) -> dict[str, Any]:
    """The engine refuses a key of `generation_kwargs` that it does not know."""
    return {
        "max_new_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
        # TRL takes an answer that ends with any other token for a truncated one.
        "stop_token_ids": stop_token_ids,
        "ignore_eos": True,
    } | (args.generation_kwargs or {})


def _seed(place: str) -> int:
    return int.from_bytes(hashlib.sha256(place.encode()).digest()[:8]) >> 1


def roll_out(
    sampler: Sampler,
    prompts: list[list[int]],
    params: dict[str, Any],
    temperature: float,
    place: str,
) -> Rollouts:
    """Sample answers. Their seeds follow from `place`, which names this call, and their order."""
    seeds = [_seed(f"{place} {index}") for index in range(len(prompts))]
    body = {
        "input_ids": prompts,
        "sampling_params": [params | {"sampling_seed": seed} for seed in seeds],
        "return_logprob": True,
        "logprob_temperature": temperature,  # the trainer's log-probs know no penalties
    }
    answers = sampler.generate(body) if prompts else []
    scored = [answer["meta_info"]["output_token_logprobs"] for answer in answers]
    return Rollouts(
        token_ids=[answer["output_ids"] for answer in answers],
        logprobs=[[entry[0] for entry in entries] for entries in scored],
    )
