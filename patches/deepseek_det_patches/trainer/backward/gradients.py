"""What several backward passes share."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current GPU, wherever its operands are."""
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()


def backward_pass(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a backward that picks its own dtypes, and has no derivative of its own."""

    @functools.wraps(function)
    def run(ctx: Any, *grads: Tensor) -> Any:
        with torch.autocast(grads[0].device.type, enabled=False), on_device_of(grads[0]):
            return function(ctx, *grads)

    return once_differentiable(run)


def for_product(x: Tensor) -> Tensor:
    """Widen x on a CPU, where torch's 16-bit products can take 17 times as long as float32's."""
    return x.float() if not x.is_cuda and x.itemsize == 2 else x


def check_no_past(past: int) -> None:
    if past:
        raise RuntimeError(
            "no gradient flows through past_key_values; pass whole sequences to train"
        )


def add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    """total[ids] += rows, without atomics. Each device has one ordered way to add."""
    if total.is_cuda:
        total.index_put_((ids,), rows, accumulate=True)
    else:
        total.index_add_(0, ids, rows)


def rms_norm_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the weight."""
    width = x.shape[-1]
    if x.is_cuda:
        from deepseek_det_kernels.training import norm as kernels

        if 0 < width <= kernels.WIDEST:
            return kernels.rms_norm_gradients(grad, x, weight, eps)
    wide = x.float()
    factor = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / width + eps).rsqrt()
    normed = wide * factor
    grad = grad.float()
    weighted = grad * weight.float()
    along = (weighted * normed).sum(-1, keepdim=True) / width
    x_grad = torch.addcmul(weighted, normed, along, value=-1) * factor
    return x_grad.to(x.dtype), (grad * normed).reshape(-1, width).sum(0).to(weight.dtype)


def mixing_gradients(grad: Tensor, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `weights.mT @ x`, for float32 weights [tokens, inputs, outputs]."""
    if x.is_cuda:
        from deepseek_det_kernels.training import mixing as kernels

        return kernels.mixing_gradients(grad, weights, x)
    grad = grad.float()
    return x.float() @ grad.mT, (weights @ grad).to(x.dtype)


class _Exactly(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, results: list[Tensor], formula: Callable[..., Any], *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        ctx.formula = formula
        return tuple(result.detach() for result in results)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x if x is None else x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            results = ctx.formula(*inputs)
        found = iter(torch.autograd.grad(results, [x for x in inputs if x is not None], grads))
        return None, None, *(x if x is None else next(found) for x in inputs)


def exactly(
    results: list[Tensor], formula: Callable[..., Any], *inputs: Tensor | None
) -> tuple[Tensor, ...]:
    """Give a kernel's results the gradients of `formula(*inputs)`, which differs only in rounding.

    The formula runs in the backward pass, so only the inputs are kept.
    """
    return _Exactly.apply(results, formula, *inputs)


class StraightThrough(torch.autograd.Function):
    """Returns the rounded weights, and hands their gradient to the master unchanged."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, rounded: Tensor) -> Tensor:
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Callable[..., Tensor], x: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return kernel(x, weight, eps)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return None, *rms_norm_gradients(grad, x, weight, ctx.eps), None
