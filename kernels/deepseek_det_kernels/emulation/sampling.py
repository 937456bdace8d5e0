"""The sampler's noise, and the normalizer of a log-softmax.

Reduction order: a row is cut into chunks of 4,096 logits. Each chunk's weights, relative to its own
peak, are a `tree_sum`, and so are the chunks' totals once they are scaled to the row's peak.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats import Normalizer
from ..launch import power_of_two
from .rows import tree_sum
from .special import exp, log

CHUNK = 4096


def gumbel(bits: np.ndarray) -> Tensor:
    """-log(-log(1 - u)). A series stands in for the inner logarithm where u is small."""
    u = ((torch.from_numpy(bits.astype(np.float32)) + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return -log(torch.where(u < 1 / 32, series, -log(1 - u)))


def normalizer(logits: Tensor, scales: Tensor) -> Normalizer:
    x = logits.float() * scales[:, None]
    size = min(CHUNK, power_of_two(x.shape[1]))
    chunks = pad(x, (0, -x.shape[1] % size), value=-torch.inf).unflatten(1, (-1, size))
    peaks = chunks.amax(2, keepdim=True)
    totals = tree_sum(exp(chunks - peaks).masked_fill(chunks == -torch.inf, 0))
    peak = peaks.amax(1, keepdim=True)
    total = tree_sum((totals * exp(peaks - peak))[..., 0])
    return Normalizer(peak.flatten(), log(total).flatten())
