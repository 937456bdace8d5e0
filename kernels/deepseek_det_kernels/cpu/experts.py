"""Expert matmuls, one dense product per expert.

`combine` adds weight * output in float32, pick by pick.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .activation import silu_mul
from .matmul import matmul

Groups = tuple[Tensor, ...]  # each expert's pick numbers: token * picks_per_token + rank


def group(ids: Tensor, experts: int) -> Groups:
    flat = ids.flatten()
    return flat.argsort(stable=True).split(flat.bincount(minlength=experts).tolist())


def expert_linear(
    x: Tensor,
    weight: Tensor,
    groups: Groups,
    gate: bool = False,
    product: Callable[[Tensor, Tensor], Tensor] = matmul,
) -> Tensor:
    out = x.new_empty(sum(map(len, groups)), weight.shape[1])
    for expert, picks in enumerate(groups):
        if len(picks):
            out[picks] = product(x[picks // (len(out) // len(x))], weight[expert].T)
    return silu_mul(out) if gate else out


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    terms = outputs.unflatten(0, weights.shape).float() * weights[..., None]
    return sum(terms.unbind(1), torch.zeros(())).to(outputs.dtype)
