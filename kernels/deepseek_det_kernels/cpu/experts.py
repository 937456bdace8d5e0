"""Expert matmuls, one dense product per expert.

`combine` adds weight * output in float32, pick by pick.
"""

from collections.abc import Callable
from operator import itemgetter

import torch
from torch import Tensor

from ..formats import Activation
from ..weight_formats import Weight, as_tensor, map_tensors
from .activation import activate
from .matmul import matmul

Groups = tuple[Tensor, ...]  # each expert's pick numbers: token * picks_per_token + rank


def group(ids: Tensor, experts: int) -> Groups:
    flat = ids.flatten()
    return flat.argsort(stable=True).split(flat.bincount(minlength=experts).tolist())


def _linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """A quantized weight is widened only while it is used."""
    return matmul(x, as_tensor(weight, x.dtype).T, bias)


def expert_linear(
    x: Tensor,
    weight: Weight,
    groups: Groups,
    activation: Activation | None = None,
    bias: Tensor | None = None,
    *,
    linear: Callable[[Tensor, Weight, Tensor | None], Tensor] = _linear,
    activate: Callable[[Tensor, Activation], Tensor] = activate,
) -> Tensor:
    out = x.new_empty(sum(map(len, groups)), weight.shape[1])
    for expert, picks in enumerate(groups):
        if len(picks):
            matrix = map_tensors(weight, itemgetter(expert))
            rows = x[picks // (len(out) // len(x))]
            out[picks] = linear(rows, matrix, None if bias is None else bias[expert])
    return activate(out, activation) if activation else out


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    terms = outputs.unflatten(0, weights.shape).float() * weights[..., None]
    return sum(terms.unbind(1), torch.zeros(())).to(outputs.dtype)
