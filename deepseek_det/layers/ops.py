"""The operations that layers are made of, and the one place where the determinism flag picks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.formats import (
    Contexts,
    DrawSettings,
    Filters,
    Fp8Weight,
    History,
    IndexOperands,
    Normalizer,
    Weight,
)

from . import signatures
from .v4_ops import V4Ops, cpu_v4_ops, triton_v4_ops


@dataclass(frozen=True, kw_only=True)
class Ops:
    """Arithmetic alone. The kernel of the same name documents each operation."""

    matmul: signatures.Matmul
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    add_rms_norm: signatures.AddRmsNorm
    layer_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    choose_keys: signatures.ChooseKeys
    round_index: Callable[[IndexOperands, Tensor], None]
    silu_mul: Callable[[Tensor], Tensor]
    rope_and_cache: signatures.RopeAndCache
    route: signatures.Route
    group: Callable[[Tensor, int], signatures.Groups]
    expert_linear: signatures.ExpertLinear
    biased_expert_linear: signatures.BiasedExpertLinear
    combine: Callable[[Tensor, Tensor], Tensor]
    normalizer: Callable[[Tensor, Tensor], Normalizer]
    hash_contexts: Callable[[Contexts, History], Tensor]
    draw: signatures.Draw
    v4: V4Ops
    redraw: Callable[[Tensor, DrawSettings, Filters, Tensor], None] | None = None  # else, a sort
    resting_linear: signatures.RestingLinear | None = None  # else, `matmul`
    resting_head_product: Callable[[Tensor, Tensor], Tensor] | None = None  # likewise
    fp8_linear: signatures.Fp8Linear | None = None
    takes_mixtures: bool = False  # whether add_rms_norm can sum over experts too

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        if not isinstance(weight, Fp8Weight):
            if self.resting_linear:
                return self.resting_linear(x, weight, bias, out_dtype)
            return self.matmul(x, weight.T, bias, out_dtype=out_dtype)
        if self.fp8_linear is None or out_dtype is not None:
            raise TypeError(
                "this product cannot take an FP8 weight: it must be dequantized when it is loaded"
            )
        return self.fp8_linear(x, weight, bias)

    def head_product(self, x: Tensor, matrices: Tensor) -> Tensor:
        """x [tokens, heads, depth] times each head's matrix [heads, depth, width]."""
        if self.resting_head_product:
            return self.resting_head_product(x, matrices)
        out = x.new_empty(*x.shape[:2], matrices.shape[2])
        self.matmul(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
        return out


def _stock_matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if a.dim() == 3:
        return torch.bmm(a, b, out=out)
    if out_dtype in (None, a.dtype):
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    product = (
        torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else torch.mm(a.float(), b.float())
    )
    return product if bias is None else product + bias


def _stock_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def _stock_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _stock_rms_norm(total, weight, eps), total


def _stock_silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _triton_ops() -> Ops:
    from deepseek_det_kernels import activation, norm
    from deepseek_det_kernels.attention import index_rounding, indexer, rope
    from deepseek_det_kernels.gemm import fp8, linear, matmul
    from deepseek_det_kernels.moe import biased_experts, experts, grouping, router
    from deepseek_det_kernels.sampling import contexts, gumbel, rejection, softmax

    return Ops(
        matmul=matmul.matmul,
        rms_norm=norm.rms_norm,
        add_rms_norm=norm.add_rms_norm,
        layer_norm=norm.layer_norm,
        choose_keys=indexer.choose_keys,
        round_index=index_rounding.round_index,
        silu_mul=activation.silu_mul,
        rope_and_cache=rope.rope_and_cache,
        route=router.route,
        group=grouping.group,
        expert_linear=experts.expert_linear,
        biased_expert_linear=biased_experts.biased_expert_linear,
        combine=experts.combine,
        normalizer=softmax.normalizer,
        hash_contexts=contexts.hash_contexts,
        draw=gumbel.draw,
        v4=triton_v4_ops(),
        redraw=rejection.redraw,
        resting_linear=linear.linear,
        resting_head_product=linear.head_product,
        fp8_linear=fp8.fp8_linear,
        takes_mixtures=True,
    )


def _cpu_ops() -> Ops:
    from deepseek_det_kernels.cpu import (
        activation,
        biased_experts,
        experts,
        gumbel,
        indexer,
        matmul,
        norm,
        rope,
        router,
        softmax,
    )

    return Ops(
        matmul=matmul.matmul,
        rms_norm=norm.rms_norm,
        add_rms_norm=norm.add_rms_norm,
        layer_norm=norm.layer_norm,
        choose_keys=indexer.choose_keys,
        round_index=indexer.round_index,
        silu_mul=activation.silu_mul,
        rope_and_cache=rope.rope_and_cache,
        route=router.route,
        group=experts.group,
        expert_linear=experts.expert_linear,
        biased_expert_linear=biased_experts.biased_expert_linear,
        combine=experts.combine,
        normalizer=softmax.normalizer,
        hash_contexts=gumbel.hash_contexts,
        draw=gumbel.draw,
        v4=cpu_v4_ops(),
    )


@cache  # the trainer and the torch overrides ask at every operation
def pick_ops(device_type: str, deterministic: bool) -> Ops:
    """Normal mode takes torch's operation wherever torch has a fast one,
    and shares the fused kernels.
    """
    if device_type == "cuda":
        return (
            _triton_ops()
            if deterministic
            else replace(
                _triton_ops(), matmul=_stock_matmul, resting_linear=None, resting_head_product=None
            )
        )
    ops = _cpu_ops()
    if deterministic:
        return ops
    from deepseek_det_kernels.cpu import biased_experts, experts

    return replace(
        ops,
        matmul=_stock_matmul,
        rms_norm=_stock_rms_norm,
        add_rms_norm=_stock_add_rms_norm,
        silu_mul=_stock_silu_mul,
        expert_linear=partial(experts.expert_linear, product=torch.mm),
        biased_expert_linear=partial(biased_experts.biased_expert_linear, product=_stock_matmul),
    )
