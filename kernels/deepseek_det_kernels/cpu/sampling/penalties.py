"""Lowers the logits of the tokens that a request has already drawn, with the GPU's bits."""

import torch
from torch import Tensor

from ...formats import History, Penalties


def penalize(logits: Tensor, penalties: Penalties, history: History) -> None:
    for row in (penalties.stops > penalties.starts).nonzero()[:, 0].tolist():
        table_row, start, stop, frequency, presence, repetition = (own[row] for own in penalties)
        earlier = history.tokens_at(table_row, torch.arange(int(start), int(stop)))
        ids, counts = earlier.unique(return_counts=True)
        lowered = logits[row, ids] - frequency * counts - presence
        logits[row, ids] = torch.where(lowered > 0, lowered / repetition, lowered * repetition)
