"""Rollouts from an engine, and the ways in which a trainer batches them."""

from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from deepseek_det.models.synthetic import CONFIGS
from deepseek_det_patches import DeepseekV41ForCausalLM, token_logprobs  # noqa: F401, for `load`
from tests.helpers import random_prompt

# test_sparse.py has those with an indexer.
FAMILIES = [
    name
    for name, values in CONFIGS.items()
    if not {"quantization_config", "index_topk", "text_config"} & {*values}
]


class Rollout(NamedTuple):
    tokens: list[int]  # the prompt, then the answer
    logprobs: torch.Tensor  # of the answer


def load(folder, dtype=torch.float32, device="cpu", **options):
    # transformers' grouped experts need aligned sizes, which the small models lack.
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", **options
    )
    return model.to(device)


def sample(engine, temperature=1.0, lengths=(1, 21, 140), new_tokens=6):
    prompts = [random_prompt(length) for length in lengths]
    settings = {"temperature": temperature, "max_new_tokens": new_tokens, "ignore_eos": True}
    results = engine.generate(input_ids=prompts, sampling_params=settings, return_logprob=True)
    scored = [result["meta_info"]["output_token_logprobs"] for result in results]
    return [
        Rollout(
            prompt + [entry[1] for entry in entries], torch.tensor([entry[0] for entry in entries])
        )
        for prompt, entries in zip(prompts, scored, strict=True)
    ]


def batched(sequences, style, device="cpu"):
    """The model's inputs, and where each sequence ends in them, as (row, column)."""
    lengths = [len(tokens) for tokens in sequences]
    width = max(map(len, sequences))
    if style == "packed":
        inputs = {
            "input_ids": [sum(sequences, [])],
            "position_ids": [[at for n in lengths for at in range(n)]],
        }
        ends = [(0, sum(lengths[: index + 1])) for index in range(len(lengths))]
    else:
        lefts = [width - length if style == "left" else 0 for length in lengths]

        def padded(rows):
            return [
                [0] * left + row + [0] * (width - left - len(row))
                for left, row in zip(lefts, rows, strict=True)
            ]

        inputs = {
            "input_ids": padded(sequences),
            "attention_mask": padded([[1] * length for length in lengths]),
        }
        ends = list(enumerate(map(sum, zip(lefts, lengths, strict=True))))
    return {name: torch.tensor(value, device=device) for name, value in inputs.items()}, ends


def rescored(model, rollouts, style="right", temperature=1.0, **options):
    """The trainer's log-probs of the answers, end to end."""
    inputs, ends = batched([rollout.tokens for rollout in rollouts], style, model.device)
    logprobs = token_logprobs(
        model(**inputs, **options).logits[:, :-1], inputs["input_ids"][:, 1:], temperature
    )
    answers = zip(ends, rollouts, strict=True)
    return torch.cat(
        [logprobs[row, end - 1 - len(own.logprobs) : end - 1] for (row, end), own in answers]
    ).cpu()


def sampled(rollouts):
    return torch.cat([rollout.logprobs for rollout in rollouts])


def made_up(*lengths):
    """Rollouts in which every token but the first counts."""
    return [Rollout(random_prompt(length), torch.zeros(length - 1)) for length in lengths]


def gradients(model, rollouts, style="right", **options):
    model.zero_grad()
    logprobs = rescored(model, rollouts, style, 0.7, **options)
    (logprobs * torch.linspace(-1, 2, len(logprobs))).sum().backward()
    return {name: value.grad for name, value in model.named_parameters() if value.requires_grad}
