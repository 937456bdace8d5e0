"""The check that a sampler and a trainer agree."""

from typing import Any

import torch
from torch import Tensor

from deepseek_det.errors import EngineError, RemoteError, RequestError
from deepseek_det.tracing.locating import locate
from deepseek_det.tracing.records import MOST_TOKENS

ADVICE = (
    "Compare their fingerprints, weights and temperature, "
    "or pass engine, model and input_ids to have the first differing operation named"
)


def _explanation(engine: Any, model: Any, sequence: Tensor) -> str:
    try:
        found = locate(engine, model, sequence[:MOST_TOKENS].tolist())
    except (RequestError, EngineError, RemoteError) as error:  # it must not hide the gap
        return f"It could not be located: {error}"
    text = f"With the engine as A and the trainer as B:\n{found}"
    if found.is_equal:
        text += "\nSo compare the temperatures and the tokens, and whether the rollout is stale."
    return text


def require_zero_gap(
    sampled: Tensor,
    trained: Tensor,
    mask: Tensor | None = None,
    token_ids: Tensor | None = None,
    *,
    engine: Any = None,
    model: Any = None,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> None:
    """Raise a RuntimeError that names the first token whose two log-probs differ in any bit.

    All have one shape, such as [batch, length]. Tokens whose `mask` is 0 do not count.
    Given the `engine`, the patched `model` and its inputs [batch, any length], the error also
    names the first operation that differs.
    """
    if len({item is None for item in (engine, model, input_ids)}) > 1:
        raise ValueError("give all of engine, model and input_ids, or none")
    if input_ids is not None:
        if not (input_ids.dim() == sampled.dim() == 2 and len(input_ids) == len(sampled)):
            raise ValueError("input_ids and sampled must both be [batch, length]")
        if attention_mask is not None and attention_mask.shape != input_ids.shape:
            raise ValueError("attention_mask must have the shape of input_ids")
    for name, tensor in (("trained", trained), ("mask", mask), ("token_ids", token_ids)):
        if tensor is not None and tensor.shape != sampled.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but sampled has {tuple(sampled.shape)}"
            )
    for name, tensor in (("sampled", sampled), ("trained", trained)):
        if tensor.dtype != torch.float32:
            raise ValueError(f"{name} is {tensor.dtype}, but the server's log-probs are float32")
    sampled = sampled.detach().to(trained.device)
    trained = trained.detach()
    counts = torch.ones_like(trained, dtype=torch.bool)
    if mask is not None:
        counts = mask.to(trained.device, torch.bool)
    differs = counts & ((sampled.view(torch.int32) != trained.view(torch.int32)) | trained.isnan())
    if not differs.any():
        return
    first = tuple(differs.nonzero()[0].tolist())
    token = "" if token_ids is None else f", token id {int(token_ids[first])}"
    advice = ADVICE
    if input_ids is not None:
        sequence = input_ids[first[0]]
        if attention_mask is not None:
            sequence = sequence[attention_mask[first[0]].bool()]
        advice = _explanation(engine, model, sequence)
    raise RuntimeError(
        f"{int(differs.sum())} of {int(counts.sum())} log-probs differ, "
        f"by up to {(sampled - trained)[differs].abs().max():.3g}. "
        f"The first is at {list(first)}{token}: the sampler has {sampled[first]:.9g}, "
        f"and the trainer {trained[first]:.9g}. {advice}"
    )
