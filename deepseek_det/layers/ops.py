"""The operations that layers are made of, and the one place where the determinism flag picks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.compressed_format import CompressedLayer, Entries, Places, Selection
from deepseek_det_kernels.formats import (
    SWIGLU,
    Activation,
    Contexts,
    DrawSettings,
    Filters,
    HiddenState,
    History,
    HyperConnectionWeights,
    IndexOperands,
    NgramTable,
    Normalizer,
    Penalties,
    StepTokens,
)
from deepseek_det_kernels.weight_formats import Rows, Weight, as_tensor

from . import signatures


@dataclass(frozen=True, kw_only=True)
class Ops:
    """The arithmetic. `_triton_ops` names each operation's GPU function, which documents it."""

    matmul: signatures.Matmul
    linear: signatures.Linear
    head_product: Callable[[Tensor, Tensor], Tensor]
    group_linear: Callable[[Tensor, Any], Tensor]
    activate: signatures.Activate
    quantize_for: Callable[[Weight, Tensor], Rows] = lambda weight, x: x

    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    add_rms_norm: signatures.AddRmsNorm
    layer_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    hyper_connect: Callable[[HiddenState, HyperConnectionWeights], tuple[Tensor, HiddenState]]
    join_copies: Callable[[HiddenState], Tensor]
    takes_mixtures: bool = False  # whether the residual's kernels can sum over experts too

    rope_and_cache: signatures.RopeAndCache
    round_index: Callable[[IndexOperands, Tensor], None]
    choose_keys: signatures.ChooseKeys

    store_keys: Callable[[Tensor, CompressedLayer, Places], None]
    compress: Callable[[CompressedLayer, Places, Tensor | None], None]
    store_index_keys: Callable[[Tensor, Tensor, CompressedLayer, Places], None]
    keep_inputs: Callable[[CompressedLayer, Places], None]
    rotate_queries: Callable[
        [Tensor, Tensor | None, CompressedLayer, Places], tuple[Tensor, Tensor | None]
    ]
    choose_entries: Callable[[Tensor, Tensor, Entries, Selection, Places], Entries]
    attend_compressed: Callable[[Tensor, CompressedLayer, Places], Tensor]

    look_up_ngrams: Callable[[NgramTable, Tensor, StepTokens, History, range, torch.dtype], Tensor]
    add_memory: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]

    route: signatures.Route
    group: Callable[[Tensor, int], signatures.Groups]
    expert_linear: signatures.ExpertLinear
    combine: signatures.Combine

    enter_tokens: Callable[[StepTokens, History], None]
    hash_contexts: Callable[[Contexts, History], Tensor]
    penalize: Callable[[Tensor, Penalties, History], None]
    normalizer: Callable[[Tensor, Tensor], Normalizer]
    draw: signatures.Draw
    redraw: Callable[[Tensor, DrawSettings, Filters, Tensor], None]

    def encoder(self, weight: Weight) -> Callable[[Tensor], Rows]:
        """The function that converts an input of `weight` before ranks send it to each other."""
        return partial(self.quantize_for, weight)


def products_by(matmul: signatures.Matmul, quantized: Ops | None = None) -> dict[str, Any]:
    """The four products of `Ops`, all through `matmul` unless the weight is quantized."""

    def linear(
        x: Tensor, weight: Any, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        if quantized and not isinstance(weight, Tensor):
            return quantized.linear(x, weight, bias, out_dtype)
        return matmul(x, weight.T, bias, out_dtype=out_dtype)

    def head_product(x: Tensor, matrices: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:2], matrices.shape[2])
        matmul(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
        return out

    def group_linear(x: Tensor, weight: Any) -> Tensor:
        if quantized and not isinstance(weight, Tensor):
            return quantized.group_linear(x, weight)
        return head_product(x, weight.mT)

    return {
        "matmul": matmul,
        "linear": linear,
        "head_product": head_product,
        "group_linear": group_linear,
    }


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


def _stock_linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return _stock_matmul(x, as_tensor(weight, x.dtype).T, bias)


def _stock_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def _stock_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _stock_rms_norm(total, weight, eps), total


def _stock_activate(gate_up: Tensor, activation: Activation = SWIGLU) -> Tensor:
    from deepseek_det_kernels.cpu.activation import activate

    if activation != SWIGLU:  # torch has no operation for it
        return activate(gate_up, activation)
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _triton_ops() -> Ops:
    from deepseek_det_kernels import activation, hyper_connections, norm
    from deepseek_det_kernels.attention import index_rounding, indexer, rope
    from deepseek_det_kernels.compressed import attention, compressor, engram, queries
    from deepseek_det_kernels.compressed.indexer import choose_entries
    from deepseek_det_kernels.gemm import linear, matmul, quantize
    from deepseek_det_kernels.moe import experts, grouping, router
    from deepseek_det_kernels.sampling import contexts, gumbel, penalties, rejection, softmax

    return Ops(
        matmul=matmul.matmul,
        linear=linear.linear,
        head_product=linear.head_product,
        group_linear=linear.group_linear,
        activate=activation.activate,
        quantize_for=quantize.quantize_for,
        rms_norm=norm.rms_norm,
        add_rms_norm=norm.add_rms_norm,
        layer_norm=norm.layer_norm,
        hyper_connect=hyper_connections.hyper_connect,
        join_copies=hyper_connections.join_copies,
        takes_mixtures=True,
        rope_and_cache=rope.rope_and_cache,
        round_index=index_rounding.round_index,
        choose_keys=indexer.choose_keys,
        store_keys=compressor.store_keys,
        compress=compressor.compress,
        store_index_keys=compressor.store_index_keys,
        keep_inputs=compressor.keep_inputs,
        rotate_queries=queries.rotate_queries,
        choose_entries=choose_entries,
        attend_compressed=attention.attend,
        look_up_ngrams=engram.look_up_ngrams,
        add_memory=engram.add_memory,
        route=router.route,
        group=grouping.group,
        expert_linear=experts.expert_linear,
        combine=experts.combine,
        enter_tokens=contexts.enter_tokens,
        hash_contexts=contexts.hash_contexts,
        penalize=penalties.penalize,
        normalizer=softmax.normalizer,
        draw=gumbel.draw,
        redraw=rejection.redraw,
    )


def _cpu_ops() -> Ops:
    from deepseek_det_kernels.cpu import (
        activation,
        experts,
        hyper_connections,
        indexer,
        matmul,
        norm,
        rope,
        router,
    )
    from deepseek_det_kernels.cpu.compressed import attention as compressed_attention
    from deepseek_det_kernels.cpu.compressed import compressor, engram
    from deepseek_det_kernels.cpu.sampling import contexts, filters, gumbel, penalties, softmax

    return Ops(
        **products_by(matmul.matmul),
        activate=activation.activate,
        rms_norm=norm.rms_norm,
        add_rms_norm=norm.add_rms_norm,
        layer_norm=norm.layer_norm,
        hyper_connect=hyper_connections.hyper_connect,
        join_copies=hyper_connections.join_copies,
        rope_and_cache=rope.rope_and_cache,
        round_index=indexer.round_index,
        choose_keys=indexer.choose_keys,
        store_keys=compressor.store_keys,
        compress=compressor.compress,
        store_index_keys=compressor.store_index_keys,
        keep_inputs=compressor.keep_inputs,
        rotate_queries=compressed_attention.rotate_queries,
        choose_entries=compressed_attention.choose_entries,
        attend_compressed=compressed_attention.attend,
        look_up_ngrams=engram.look_up_ngrams,
        add_memory=engram.add_memory,
        route=router.route,
        group=experts.group,
        expert_linear=experts.expert_linear,
        combine=experts.combine,
        enter_tokens=contexts.enter_tokens,
        hash_contexts=contexts.hash_contexts,
        penalize=penalties.penalize,
        normalizer=softmax.normalizer,
        draw=gumbel.draw,
        redraw=filters.redraw,
    )


def emulated_ops() -> Ops:
    """The bits of `_triton_ops` on a Hopper GPU, on a CPU. What rounds alike on both is shared."""
    from deepseek_det_kernels.emulation import (
        compressed,
        hyper_connections,
        indexer,
        products,
        router,
        rows,
        sampling,
        special,
    )

    cpu = _cpu_ops()
    draw = _given(cpu.draw, gumbel=sampling.gumbel)
    return replace(
        cpu,
        matmul=products.matmul,
        linear=products.linear,
        head_product=products_by(products.matmul)["head_product"],
        group_linear=products.group_linear,
        activate=rows.activate,
        rms_norm=rows.rms_norm,
        add_rms_norm=rows.add_rms_norm,
        layer_norm=rows.layer_norm,
        hyper_connect=_given(
            cpu.hyper_connect, gates_of=hyper_connections.gates, rms_norm=rows.rms_norm
        ),
        rope_and_cache=_given(cpu.rope_and_cache, rms_norm=rows.rms_norm),
        choose_keys=indexer.choose_keys,
        store_keys=_given(cpu.store_keys, rms_norm=rows.rms_norm),
        compress=_given(cpu.compress, pool=compressed.pool, rms_norm=rows.rms_norm),
        store_index_keys=_given(cpu.store_index_keys, rms_norm=rows.rms_norm),
        rotate_queries=_given(cpu.rotate_queries, rms_norm=rows.rms_norm),
        choose_entries=indexer.choose_entries,
        attend_compressed=compressed.attend,
        add_memory=rows.add_memory,
        route=router.route,
        expert_linear=_given(cpu.expert_linear, linear=products.linear, activate=rows.activate),
        normalizer=sampling.normalizer,
        draw=draw,
        redraw=_given(cpu.redraw, draw=draw, exp=special.accurate_exp),
    )


def _given(operation: Callable[..., Any], **arithmetic: Any) -> Callable[..., Any]:
    """A CPU operation, with other functions for the steps that it takes as arguments."""
    return partial(operation, **arithmetic)


@cache  # the trainer and the torch overrides ask at every operation
def pick_ops(device_type: str, deterministic: bool) -> Ops:
    """Normal mode takes torch's operation wherever torch has a fast one, and shares the rest."""
    ops = _triton_ops() if device_type == "cuda" else _cpu_ops()
    if deterministic:
        return ops
    if device_type == "cuda":
        return replace(ops, **products_by(_stock_matmul, quantized=ops))
    return replace(
        ops,
        **products_by(_stock_matmul),
        activate=_stock_activate,
        rms_norm=_stock_rms_norm,
        add_rms_norm=_stock_add_rms_norm,
        expert_linear=_given(ops.expert_linear, linear=_stock_linear),
    )
