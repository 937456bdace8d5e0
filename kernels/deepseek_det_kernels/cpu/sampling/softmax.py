"""The normalizer of a log-softmax.

Reduction order: exp(x - the row's peak) is summed by `tree_sum`.
"""

from torch import Tensor

from ...formats import Normalizer
from ..primitives import tree_sum


def normalizer(logits: Tensor, scales: Tensor) -> Normalizer:
    x = logits.float() * scales[:, None]
    peak = x.amax(-1, keepdim=True)
    return Normalizer(peak[:, 0], tree_sum(x.sub_(peak).exp_()).log()[:, 0])
