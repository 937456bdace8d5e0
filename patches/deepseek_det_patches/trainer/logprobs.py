"""The server's log-prob routine, with a gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from deepseek_det.layers.ops import pick_ops
from deepseek_det.sampling.logprobs import logprobs_at
from deepseek_det.sampling.params import GREEDY_BELOW

from .backward.gradients import backward_pass, on_device_of


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, token_ids: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(logits, token_ids)
        ctx.scale = scale
        rows = logits.reshape(-1, logits.shape[-1])
        ops = pick_ops(logits.device.type, True)
        scales = rows.new_full((len(rows),), scale, dtype=torch.float32)
        with on_device_of(logits):
            return (
                logprobs_at(ops, rows, scales, token_ids.reshape(-1, 1))
                .view(token_ids.shape)
                .clone()
            )

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, token_ids = ctx.saved_tensors
        scaled = logits if ctx.scale == 1 else logits.float() * ctx.scale
        own = grad[..., None] * ctx.scale
        # One id to a row, so no two additions meet.
        out = (
            scaled.softmax(-1, dtype=torch.float32)
            .mul_(-own)
            .scatter_add_(-1, token_ids[..., None], own)
        )
        return out.to(logits.dtype), None, None


def check_temperature(temperature: float) -> None:
    if not GREEDY_BELOW <= temperature < math.inf:
        raise ValueError(
            f"temperature {temperature}: it must be finite and at least {GREEDY_BELOW}; "
            "the server reports a greedy request's log-probs at temperature 1"
        )


def token_logprobs(logits: Tensor, token_ids: Tensor, temperature: float = 1.0) -> Tensor:
    """log_softmax(logits / temperature) at `token_ids`, in float32,
    for logits [..., vocab] and ids [...].
    """
    check_temperature(temperature)
    if logits.dim() < 1 or logits.shape[:-1] != token_ids.shape:
        raise ValueError(
            f"logits of shape {tuple(logits.shape)} do not fit token_ids of shape "
            f"{tuple(token_ids.shape)}"
        )
    if logits.dtype not in (
        torch.float32,
        torch.bfloat16,
        torch.float16,
    ) or logits.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"logits must be float32, bfloat16 or float16 on cpu or cuda: {logits.dtype}, "
            f"{logits.device}"
        )
    if token_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"token_ids must be int32 or int64, not {token_ids.dtype}")
    if ((token_ids < 0) | (token_ids >= logits.shape[-1])).any():
        raise ValueError(
            f"token_ids must be from 0 to {logits.shape[-1] - 1}; "
            "mask the result instead of the ids"
        )
    return _Logprobs.apply(logits, token_ids.to(logits.device, torch.int64), 1 / temperature)
