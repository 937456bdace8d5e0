"""Changes to the logits before a draw: penalties, then bias, then the ban on stopping early.

All of it is element-wise, or a sum of integers.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.formats import History
from deepseek_det_kernels.transfer import Uploader

from .sites import SampleSites


def padded(lists: Sequence[Sequence[float]], filler: float) -> np.ndarray:
    array = np.full((len(lists), max(map(len, lists))), filler)
    for row, values in zip(array, lists, strict=True):
        row[: len(values)] = values
    return array


def _is_too_early(sites: SampleSites) -> np.ndarray:
    return sites.positions - sites.prompt_lengths < sites.settings["min_new_tokens"]


def needs_adjusting(sites: SampleSites) -> np.ndarray:
    changes = sites.settings["is_penalized"] | sites.settings["logit_bias"] | _is_too_early(sites)
    return changes & sites.is_draw


def _penalized(logits: Tensor, sites: SampleSites, history: History, upload: Uploader) -> Tensor:
    """Frequency and presence, then repetition. They count the output alone."""
    settings = sites.settings
    columns = (
        sites.table_rows,
        sites.prompt_lengths,
        sites.positions,
        settings["frequency_penalty"],
        settings["presence_penalty"],
        settings["repetition_penalty"],
    )
    rows, starts, stops, frequency, presence, repetition = (x[:, None] for x in upload(*columns))
    longest = int((sites.positions - sites.prompt_lengths)[settings["is_penalized"]].max())
    positions = starts + torch.arange(longest, device=logits.device)
    earlier = history.tokens_at(rows, torch.minimum(positions, stops - 1))
    counts = torch.zeros_like(logits, dtype=torch.int32)
    counts.scatter_add_(1, earlier.long(), (positions < stops).int())
    lowered = logits - frequency * counts - presence
    scaled = torch.where(lowered > 0, lowered / repetition, lowered * repetition)
    return torch.where(counts > 0, scaled, logits)


def adjusted(logits: Tensor, sites: SampleSites, history: History, upload: Uploader) -> Tensor:
    """A new tensor."""
    vocab_size = logits.shape[1]
    if sites.settings["is_penalized"].any():
        logits = _penalized(logits, sites, history, upload)
    # Short lists are filled with the id of a spare column.
    logits = torch.nn.functional.pad(logits, (0, 1))
    if sites.settings["logit_bias"].any():
        ids = padded([[token for token, _ in own.logit_bias] for own in sites.params], vocab_size)
        values = padded([[bias for _, bias in own.logit_bias] for own in sites.params], 0.0)
        biased, biases = upload(ids, values)
        logits.scatter_(1, biased.long(), logits.gather(1, biased.long()) + biases)
    if (is_too_early := _is_too_early(sites)).any():
        pairs = zip(sites.params, is_too_early, strict=True)
        bans: list[list[int]] = [params.stop_token_ids if early else [] for params, early in pairs]
        (banned,) = upload(padded(bans, vocab_size))
        logits.scatter_(1, banned.long(), -torch.inf)
    return logits[:, :vocab_size]
