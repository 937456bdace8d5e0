"""Gumbel-max sampling with the same Philox counters as the Triton kernel.

Ties go to the lower id.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...formats import Cutoffs, DrawSettings

WORD = 0xFFFFFFFF


def philox(seed: int, first: np.ndarray, second: int, third: int, fourth: int = 0) -> np.ndarray:
    """Philox4x32-10 (Salmon et al., 2011):
    four words for each entry of `first`, the counter's first word.
    """
    words: list[np.ndarray] = [
        np.full(len(first), word, np.uint64) for word in (first, second, third, fourth)
    ]
    low_key = seed & WORD
    high_key = seed >> 32 & WORD
    for _ in range(10):
        left = words[0] * 0xD2511F53
        right = words[2] * 0xCD9E8D57
        words = [
            right >> 32 ^ words[1] ^ low_key,
            right & WORD,
            left >> 32 ^ words[3] ^ high_key,
            left & WORD,
        ]
        low_key = low_key + 0x9E3779B9 & WORD
        high_key = high_key + 0xBB67AE85 & WORD
    return np.stack(words, 1).ravel().astype(np.uint32)


def gumbel(bits: np.ndarray) -> Tensor:
    return torch.from_numpy(-np.log(-np.log1p((bits + 0.5) * -(2.0**-32)))).float()


def draw(
    logits: Tensor,
    settings: DrawSettings,
    cutoffs: Cutoffs | None = None,
    *,
    gumbel: Callable[[np.ndarray], Tensor] = gumbel,
) -> Tensor:
    width = logits.shape[1]
    scores = logits.clone()
    rows = zip(*(field.tolist() for field in settings), strict=True)
    for row, (scale, greedy, seed, context, index) in enumerate(rows):
        if greedy:
            continue
        counters = np.arange(-(-width // 4))
        noise = gumbel(philox(seed, counters, context & WORD, index, context >> 32 & WORD)[:width])
        scores[row] = logits[row] * scale + noise
        if cutoffs is not None:
            later_tie = (logits[row] == cutoffs.logits[row]) & (
                torch.arange(width) > cutoffs.ids[row]
            )
            scores[row].masked_fill_((logits[row] < cutoffs.logits[row]) | later_tie, -torch.inf)
    best, ids = scores.max(-1)
    return torch.where(best.isfinite(), ids, -1).int()
