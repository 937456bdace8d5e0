"""The online softmax of our attention kernels.

Reduction order: keys come in blocks. A block's weights are rounded to the model's dtype, and one
product adds them, and their weighted values, to the sums so far, once those have decayed.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .special import LOG2_E, exp2
from .tensor_core import dot

NO_PEAK = -1e30


def key_block(dtype: torch.dtype) -> int:
    return 16 if dtype == torch.float32 else 64


class Softmax(NamedTuple):
    """The state of some rows' softmax. Scores are logarithms to the base 2."""

    peak: Tensor = torch.tensor(NO_PEAK)  # [..., rows, 1]
    sums: Tensor = torch.zeros(())  # [..., rows, dim + 1]: of the weighted values, and the weights

    def with_block(self, scores: Tensor, values: Tensor) -> "Softmax":
        peak = torch.maximum(self.peak, scores.amax(-1, keepdim=True))
        weights = exp2(scores - peak).to(values.dtype)
        decayed = self.sums * exp2(self.peak - peak)
        return Softmax(peak, dot(weights, pad(values, (0, 1), value=1), decayed))

    def folded(self, later: "Softmax") -> "Softmax":
        """Join the state of the next segment of keys."""
        peak = torch.maximum(self.peak, later.peak)
        sums = self.sums * exp2(self.peak - peak) + later.sums * exp2(later.peak - peak)
        return Softmax(peak, sums)

    def output(self, dtype: torch.dtype, sinks: Tensor | None = None) -> Tensor:
        total = self.sums[..., -1:]
        if sinks is not None:
            total = total + exp2(sinks.float() * LOG2_E - self.peak)
        return (self.sums[..., :-1] * total.reciprocal()).to(dtype)
