"""Our ops behind SGLang's signatures.

Each method is a hook: its first argument is the function that it replaces.

SGLang captures these in CUDA graphs, so none may read a tensor on the host or upload one.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepseek_det.layers.ops import Ops
from deepseek_det.sampling.logprobs import logprobs_at
from deepseek_det_kernels.formats import Routing

from .hooks import Hook

SLAB_ROWS = 256  # as wide as the vocabulary, so few are worked on at a time


def all_logprobs(ops: Ops, logits: Tensor, scales: Tensor) -> Tensor:
    """The float32 log-prob of every token, from which SGLang picks the ones that were asked for."""
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    every_id = torch.arange(logits.shape[1], device=logits.device)
    for start in range(0, len(logits), SLAB_ROWS):
        rows = slice(start, start + SLAB_ROWS)
        out[rows] = logprobs_at(ops, logits[rows], scales[rows], every_id.expand_as(out[rows]))
    return out


def uncompiled(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """torch.compile picks an order of summing by timing, and picks anew for a batch of one."""
    return inspect.unwrap(original)(*args, **kwargs)


@dataclass(frozen=True)
class Arithmetic:
    ops: Ops

    def mm(
        self,
        _: Hook,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return self.ops.matmul(a, b, bias, out_dtype=out_dtype)

    def mm_to_dtype(self, _: Hook, a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
        """SGLang's own form copies the weight at every call."""
        return self.ops.matmul(a, b, out_dtype=out_dtype)

    def bmm(self, _: Hook, a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
        return self.ops.matmul(a, b, out=out)

    def log_softmax(self, _: Hook, input: Tensor, dim: int = -1) -> Tensor:
        moved = input.movedim(dim, -1)
        rows = moved.reshape(-1, moved.shape[-1])
        logprobs = all_logprobs(self.ops, rows, rows.new_ones(len(rows), dtype=torch.float32))
        return logprobs.to(input.dtype).view(moved.shape).movedim(-1, dim)

    def rms_norm(self, _: Hook, input: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
        return self.ops.rms_norm(input, weight, eps)

    def layer_add_rms_norm(
        self,
        original: Hook,
        layer: Any,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A method of SGLang's RMSNorm.

        Layers that ask for other rounding points keep SGLang's arithmetic.
        """
        is_special = layer.cast_x_before_out_mul or layer.fp32_residual or layer.override_orig_dtype
        if (
            residual is None
            or residual.dtype != x.dtype
            or is_special
            or layer.variance_size_override
        ):
            return original(layer, x, residual, post_residual_addition, *args, **kwargs)
        if post_residual_addition is not None:
            residual = residual + post_residual_addition.to(residual.dtype)
        return self.ops.add_rms_norm(x, residual, layer.weight.data, layer.variance_epsilon)

    def softmax_router(self, original: Hook, **call: Any) -> tuple[Tensor, Tensor]:
        """DeepSeek-V2's choice of experts, which SGLang 0.5.12 leaves to torch.compile."""
        # Their ids and weights follow a convention of SGLang's.
        if call["num_fused_shared_experts"]:
            return uncompiled(original, **call)
        is_scaled = call["renormalize"] and call["apply_routed_scaling_factor_on_output"]
        routing = Routing(
            call["topk"],
            groups=call["num_expert_group"],
            kept_groups=call["topk_group"],
            normalize=call["renormalize"],
            scale=call["routed_scaling_factor"] if is_scaled else 1.0,
        )
        weights, ids, _ = self.ops.route(call["gating_output"].float(), None, routing)
        return weights, ids
