"""The check that a sampler and a trainer agree."""

import torch
from torch import Tensor


def require_zero_gap(
    sampled: Tensor, trained: Tensor, mask: Tensor | None = None, token_ids: Tensor | None = None
) -> None:
    """Raise a RuntimeError that names the first token whose two log-probs differ in any bit.

    All have one shape, such as [batch, length]. Tokens whose `mask` is 0 do not count.
    """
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
    raise RuntimeError(
        f"{int(differs.sum())} of {int(counts.sum())} log-probs differ, "
        f"by up to {(sampled - trained)[differs].abs().max():.3g}. "
        f"The first is at {list(first)}{token}: the sampler has {sampled[first]:.9g}, "
        f"and the trainer {trained[first]:.9g}. Compare their fingerprints, weights and temperature"
    )
