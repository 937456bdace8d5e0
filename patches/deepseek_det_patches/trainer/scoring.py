"""A patched model's log-probs of given tokens, without their logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepseek_det.errors import StartupError

from .backward.head import Targets
from .logprobs import check_temperature


class Scores(NamedTuple):
    logprobs: Tensor
    entropies: Tensor  # zeros, unless they were asked for
    aux_loss: Tensor | None


def _forwards(model: nn.Module) -> Any:
    """Through any wrapper, such as DDP's or PEFT's."""
    for module in model.modules():
        if patch := vars(module).get("_deepseek_det_patch"):
            return patch._forwards
    raise StartupError("the model is not patched; call patch_model first")


def score(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    temperature: float,
    last: int | None,
    with_entropy: bool = False,
    **inputs: Any,
) -> Scores:
    """The pass goes through the model's own call, so that its wrappers and hooks see it."""
    check_temperature(temperature)
    if input_ids.dim() != 2 or input_ids.shape[1] < 2:
        raise ValueError("input_ids must be [batch, length], with a length of at least 2")
    most = input_ids.shape[1] - 1
    last = most if last is None else last
    if not 1 <= last <= most:
        raise ValueError(f"last must be from 1 to {most}, since the first token has no log-prob")
    if unusable := inputs.keys() & {"labels", "logits_to_keep", "past_key_values", "cache"}:
        raise ValueError(f"{min(unusable)} cannot be given: this pass makes no logits and no cache")
    is_real = torch.ones_like(input_ids, dtype=torch.bool)
    if attention_mask is not None:
        if attention_mask.shape != input_ids.shape:
            raise ValueError("attention_mask must have the shape of input_ids")
        is_real = attention_mask.bool()
    is_scored = is_real[:, 1:] & is_real[:, :-1]
    if (positions := inputs.get("position_ids")) is not None and attention_mask is None:
        is_scored = is_scored & (positions[:, 1:] != 0)  # a packed sequence's first token
    # The head also gets the last position, which scores nothing.
    token_ids = nn.functional.pad(input_ids[:, -last:].long(), (0, 1))
    wanted = nn.functional.pad(is_scored[:, -last:], (0, 1))
    with _forwards(model).scoring(Targets(token_ids, wanted, 1 / temperature, with_entropy)):
        output = model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            logits_to_keep=last + 1,
            **inputs | {"use_cache": False, "return_dict": True},
        )
    logprobs, entropies = output.logits[:, :-1].unbind(2)
    return Scores(logprobs, entropies, output.get("aux_loss"))


def sequence_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    last: int | None = None,
    **inputs: Any,
) -> Tensor:
    """The log-prob of each row's `last` tokens, by default all but the first, in float32.

    They have the bits of `token_logprobs`, but the logits are never all held. Padding and a
    sequence's first token get 0. Other `inputs`, such as `position_ids`, go to the model.
    """
    return score(model, input_ids, attention_mask, temperature, last, **inputs).logprobs
