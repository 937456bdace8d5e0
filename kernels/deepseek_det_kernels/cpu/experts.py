"""Expert matmuls, one dense product per expert.

`combine` adds weight * output in float32, pick by pick within a leaf, and then the rounded leaves.
"""

from collections.abc import Callable
from operator import itemgetter

import torch
from torch import Tensor

from ..formats import LEAVES, Activation, Mixture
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


def _total(terms: Tensor, leaves: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of terms [tokens, picks, width], of which a leaf's are neighbours."""
    total = torch.zeros_like(terms[:, 0])
    leaf_sum = terms[:, 0]
    starts_leaf = (leaves.diff(dim=1) != 0)[..., None]
    for term, is_new in zip(terms.unbind(1)[1:], starts_leaf.unbind(1), strict=True):
        total = torch.where(is_new, total + leaf_sum.to(dtype), total)
        leaf_sum = torch.where(is_new, term, leaf_sum + term)
    return (total + leaf_sum.to(dtype)).to(dtype)


def combine(mixture: Mixture, leaves: range | None = None) -> Tensor:
    outputs, weights, ids, experts, shared = mixture
    terms = outputs.unflatten(0, weights.shape).float() * weights[..., None]
    if ids is None:
        leaf_of = torch.zeros(weights.shape)
    else:
        leaf_of = torch.where(ids < experts, ids * LEAVES // experts, ids + LEAVES)
    if leaves:
        masked = (torch.where(leaf_of[..., None] == leaf, terms, 0.0) for leaf in leaves)
        return torch.stack([_total(x, leaf_of, outputs.dtype) for x in masked], 1).flatten(0, 1)
    total = _total(terms, leaf_of, outputs.dtype)
    return total if shared is None else total + shared
