"""What the patch must know of FSDP2, whose parameters are sharded between passes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def computing_device(weight: Any) -> torch.device:
    """Return the device of the weight's passes. An offloaded shard rests on the host meanwhile."""
    if hasattr(weight, "device_mesh") and weight.device_mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return weight.device


def gatherer(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return a function that makes a tensor of this model whole, as a pass sees it.

    Mixed precision rounds every parameter, even one that the server keeps in float32.
    """

    @functools.cache
    def dtype() -> torch.dtype | None:
        sharded: Any = next((part for part in model.modules() if hasattr(part, "unshard")), None)
        return None if sharded is None else sharded._get_fsdp_state()._mp_policy.param_dtype

    def whole(tensor: Any) -> Tensor:
        if not hasattr(tensor, "full_tensor"):
            return tensor
        return tensor.to(computing_device(tensor), dtype()).full_tensor()

    return whole
