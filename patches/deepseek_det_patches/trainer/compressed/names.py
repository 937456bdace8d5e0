"""The server builds V4 under DeepSeek's tensor names, and transformers has other ones."""

from torch import nn

from deepseek_det.config.model_config import ModelConfig
from deepseek_det.weights.deepseek_v4 import published_tensors

from ..adapters import AdaptedTensors

EXPERT_MATRICES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def module_names(model: nn.Module, config: ModelConfig) -> dict[str, str]:
    """Map each published name to the model's, if they differ.

    An expert's name is written as other families write it, though the model stacks its experts.
    """
    if not config.hyper_connections:
        return {}
    tensors = AdaptedTensors(model)
    shapes = {name: tuple(x.shape) for name, x in (tensors.parameters | tensors.buffers).items()}
    names = {}
    for published, (name, _, part) in published_tensors(shapes).items():
        names[published] = name
        if part:
            matrix = EXPERT_MATRICES[published.split(".")[-2]]
            names[published] = f"{name.rpartition('.')[0]}.{part[0]}.{matrix}.weight"
    return names
