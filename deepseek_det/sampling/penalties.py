"""Changes to the logits before a draw: penalties, then bias, then the ban on stopping early."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.transfer import Uploader

from .sites import SampleSites


def padded(lists: Sequence[Sequence[float]], filler: float) -> np.ndarray:
    array = np.full((len(lists), max(map(len, lists))), filler)
    for row, values in zip(array, lists, strict=True):
        row[: len(values)] = values
    return array


def _is_too_early(sites: SampleSites) -> np.ndarray:
    return sites.positions - sites.prompt_lengths < sites.settings["min_new_tokens"]


def is_biased(sites: SampleSites) -> np.ndarray:
    """Whether a bias or the ban on stopping early changes each site's logits."""
    return (sites.settings["logit_bias"] | _is_too_early(sites)) & sites.is_draw


def penalty_columns(sites: SampleSites) -> list[np.ndarray]:
    """The columns of `Penalties`. They count the output alone, and none for a site without any."""
    settings = sites.settings
    return [
        sites.table_rows,
        sites.prompt_lengths,
        sites.positions * settings["is_penalized"],
        settings["frequency_penalty"],
        settings["presence_penalty"],
        settings["repetition_penalty"],
    ]


def biased(logits: Tensor, sites: SampleSites, upload: Uploader) -> Tensor:
    """A new tensor, with the bias and the ban."""
    vocab_size = logits.shape[1]
    # Short lists are filled with the id of a spare column.
    logits = torch.nn.functional.pad(logits, (0, 1))
    if sites.settings["logit_bias"].any():
        ids = padded([[token for token, _ in own.logit_bias] for own in sites.params], vocab_size)
        values = padded([[bias for _, bias in own.logit_bias] for own in sites.params], 0.0)
        columns, biases = upload(ids, values)
        logits.scatter_(1, columns.long(), logits.gather(1, columns.long()) + biases)
    if (is_too_early := _is_too_early(sites)).any():
        pairs = zip(sites.params, is_too_early, strict=True)
        bans: list[list[int]] = [params.stop_token_ids if early else [] for params, early in pairs]
        (banned,) = upload(padded(bans, vocab_size))
        logits.scatter_(1, banned.long(), -torch.inf)
    return logits[:, :vocab_size]
