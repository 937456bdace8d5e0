"""Whether the patch would compute what a model's own modules do.

It stands in for them, so it must know them all.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from deepseek_det.config.model_config import ModelConfig
from deepseek_det.errors import StartupError
from deepseek_det.models.families import FAMILIES, parse_config

from .adapters import ONLY_LORA, AdaptedTensors, is_lora, own_modules
from .conventions import uses_hub_kernels
from .live import Shapes

V41_MODULE = f"{__package__}.compressed.v41_model"
TORCH_MODULES = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.ModuleList, nn.SiLU)
# transformers versions
OLDEST = (5, 6)
TOO_NEW = (6, 0)
PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NO_QUANTIZATION = (
    "quantized weights have no gradient; load the masters that dequantize_checkpoint writes, "
    "and give the quantized checkpoint as quantize_like"
)


def own_class(module: nn.Module) -> type:
    """The model's class, without the subclass that FSDP makes."""
    return next(
        kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed")
    )


def read_model(model: Any, quantization: dict[str, Any] | None = None) -> ModelConfig:
    """The config of a model that is made of transformers' own modules.

    `quantization` is the `quantization_config` with which it is served.
    """
    import transformers

    if not OLDEST <= tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < TOO_NEW:
        raise StartupError(
            f"transformers {transformers.__version__} is not supported; install 5.6 or a later 5.x"
        )
    kind = own_class(model)
    stock = [name for name in FAMILIES if name != "DeepseekV41ForCausalLM"]
    is_stock = kind.__name__ in stock and kind is getattr(transformers, kind.__name__, None)
    if not is_stock and kind.__module__ != V41_MODULE:
        raise StartupError(
            f"{kind.__module__}.{kind.__name__} is not supported; pass one of transformers' own "
            f"{', '.join(stock)}, or deepseek_det_patches.DeepseekV41ForCausalLM"
        )
    if getattr(model.config, "quantization_config", None) is not None:
        raise StartupError(NO_QUANTIZATION)
    if getattr(model.config, "attention_dropout", 0):
        raise StartupError(
            "attention_dropout is not supported, since the server has none; load the model with 0"
        )
    if is_lora(model.lm_head) and model.config.tie_word_embeddings:
        raise StartupError("lm_head cannot have an adapter: the server ties it to the embedding")
    for name, module in [
        *own_modules(model.model, "model"),
        *own_modules(model.lm_head, "lm_head"),
    ]:
        own = own_class(module)
        is_stock = own.__module__ in (kind.__module__, "transformers.activations") or is_lora(
            module
        )
        if not is_stock and own not in TORCH_MODULES:
            raise StartupError(
                f"{name} is a {own.__module__}.{own.__name__}, not transformers' own; {ONLY_LORA}"
            )
        is_hub_kernel = uses_hub_kernels(model) and "_kernel_repo" in vars(module)
        if "forward" in vars(module) and not is_hub_kernel:
            raise StartupError(
                f"{name} has had its forward replaced, "
                "by another patch or by a device_map's offloading"
            )
    served = {"architectures": [kind.__name__], "quantization_config": quantization}
    return parse_config(model.config.to_dict() | served)


def live_tensors(
    module: nn.Module, prefix: str, needs: Shapes, device: torch.device | None
) -> dict[str, Tensor]:
    """The module's tensors, which must be just those in `needs`.

    With a `device`, they must be ready to use there, and come with their adapters merged in.
    """
    adapted = AdaptedTensors(module, prefix)
    if extra := adapted.parameters.keys() - needs.keys():
        raise StartupError(f"{prefix}.{min(extra)} is no weight that the server has; {ONLY_LORA}")
    tensors = adapted.parameters | adapted.buffers
    for name, shape in needs.items():
        tensor = tensors.get(name)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has shape {tuple(tensor.shape)}"
            raise StartupError(
                f"{prefix}.{name} {found}, but the config gives it the shape {shape}"
            )
        if tensor.dtype not in PLAIN_DTYPES and not name.endswith(".tid2eid"):  # experts' ids
            reason = (
                NO_QUANTIZATION
                if tensor.element_size() == 1
                else "use float32, bfloat16 or float16"
            )
            raise StartupError(f"{prefix}.{name} is {tensor.dtype}; {reason}")
        if device is not None and hasattr(tensor, "device_mesh"):
            raise StartupError(
                f"{prefix}.{name} is still sharded; apply FSDP to whole decoder layers, "
                "not their parts"
            )
        if device is not None and tensor.device != device:
            raise StartupError(
                f"{prefix}.{name} is on {tensor.device}, but its input is on {device}"
            )
    if device is None:
        return tensors
    return {name: adapted.merged(name, tensors[name]) for name in needs}
