"""PEFT's LoRA, as the merged weights W + scaling * B A that a server holds.

The trainer's passes and its updates both merge here, so they get the same bits. The sum is in
float32, and is rounded once, to W's type.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from deepseek_det.errors import StartupError

ONLY_LORA = (
    "the server computes with merged weights, and of adapters the patch merges only PEFT's plain "
    "LoRA, on linear layers and experts; merge them first"
)
_LORA_CLASSES = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.ParamWrapper")


def without_peft(model: Any) -> Any:
    """The transformers model inside a `PeftModel`. It holds the adapters' layers."""
    for name, config in getattr(model, "peft_config", {}).items():
        if config.peft_type != "LORA":
            raise StartupError(f"adapter {name!r} is a {type(config).__name__}; {ONLY_LORA}")
    is_peft = any(kind.__module__.startswith("peft.") for kind in type(model).__mro__)
    return model.get_base_model() if is_peft else model


def is_lora(module: nn.Module) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}" in _LORA_CLASSES


def _path(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def own_modules(module: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The model's named modules, under the names that they had before PEFT.

    A LoRA layer comes first, and then the layer that it wraps, under the same name.
    """
    yield name, module
    if is_lora(module):
        yield from own_modules(module.base_layer, name)
        return
    for child_name, child in module.named_children():
        yield from own_modules(child, _path(name, child_name))


def _active(layer: Any, name: str) -> list[str]:
    """The adapters that the layer's own forward would add to its weight."""
    if layer.merged and layer.disable_adapters:
        raise StartupError(f"{name} has a merged adapter that is disabled; call unmerge_adapter")
    if layer.merged or layer.disable_adapters:
        return []
    adapters = [adapter for adapter in layer.active_adapters if adapter in layer.lora_A]
    for adapter in adapters:
        if getattr(layer.lora_dropout[adapter], "p", 0):
            raise StartupError(f"{name}: a merged weight has no dropout; set lora_dropout to 0")
        if adapter in layer.lora_variant or layer.lora_bias[adapter]:
            raise StartupError(f"{name} has lora_bias, or DoRA or another variant; {ONLY_LORA}")
    return adapters


def _added(total: Tensor, layer: Any, adapter: str, whole: Callable[[Tensor], Tensor]) -> Tensor:
    down = whole(layer.lora_A[adapter].weight).float()
    up = whole(layer.lora_B[adapter].weight).float()
    scaling = layer.scaling[adapter]
    if total.dim() == 2:
        return torch.addmm(total, up, down, alpha=scaling)
    # PEFT's A counts experts first, and its B ranks first.
    down = down.unflatten(0, (len(total), -1))  # [experts, rank, in]
    up = up.unflatten(1, (-1, len(total))).permute(2, 0, 1)  # [experts, out, rank]
    if getattr(layer.get_base_layer(), "is_transposed", False):
        return torch.baddbmm(total, down.mT, up.mT, alpha=scaling)
    return torch.baddbmm(total, up, down, alpha=scaling)


class AdaptedTensors:
    """A module's tensors under the names from before PEFT, and the adapters of each."""

    def __init__(self, module: nn.Module, prefix: str = "") -> None:
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self._adapters: dict[str, list[tuple[Any, str]]] = {}
        for name, part in own_modules(module):
            if is_lora(part):
                weight = _path(name, getattr(part, "parameter_name", "weight"))
                active = _active(part, _path(prefix, weight))
                self._adapters.setdefault(weight, []).extend((part, item) for item in active)
                continue
            for own_name, parameter in part._parameters.items():
                if parameter is not None:
                    self.parameters[_path(name, own_name)] = parameter
            for own_name, buffer in part._buffers.items():
                if buffer is not None and own_name not in part._non_persistent_buffers_set:
                    self.buffers[_path(name, own_name)] = buffer

    def merged(
        self, name: str, weight: Tensor, whole: Callable[[Tensor], Tensor] = lambda tensor: tensor
    ) -> Tensor:
        """Add the weight's adapters. `whole` gathers a tensor that may be sharded."""
        weight = whole(weight)
        if not self._adapters.get(name):
            return weight
        with torch.autocast(weight.device.type, enabled=False):
            total = weight.float()
            for layer, adapter in self._adapters[name]:
                total = _added(total, layer, adapter, whole)
        return total.to(weight.dtype)
