"""The server's arithmetic inside other programs.

The names below, and the two trainers in `trl`, are the package's whole public API.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .torch_ops import batch_invariant, disable_batch_invariant, enable_batch_invariant
    from .trainer.compressed.v41_model import DeepseekV41ForCausalLM
    from .trainer.gap import require_zero_gap
    from .trainer.logprobs import token_logprobs
    from .trainer.patch import ModelPatch, patch_model, unpatch_model
    from .trainer.quantized.masters import dequantize_checkpoint
    from .trainer.scoring import sequence_logprobs
    from .trainer.updates import merged_weights

__all__ = [
    "DeepseekV41ForCausalLM",
    "ModelPatch",
    "batch_invariant",
    "dequantize_checkpoint",
    "disable_batch_invariant",
    "enable_batch_invariant",
    "merged_weights",
    "patch_model",
    "require_zero_gap",
    "sequence_logprobs",
    "token_logprobs",
    "unpatch_model",
]

_HOMES = {
    "DeepseekV41ForCausalLM": "trainer.compressed.v41_model",
    "ModelPatch": "trainer.patch",
    "batch_invariant": "torch_ops",
    "dequantize_checkpoint": "trainer.quantized.masters",
    "disable_batch_invariant": "torch_ops",
    "enable_batch_invariant": "torch_ops",
    "merged_weights": "trainer.updates",
    "patch_model": "trainer.patch",
    "require_zero_gap": "trainer.gap",
    "sequence_logprobs": "trainer.scoring",
    "token_logprobs": "trainer.logprobs",
    "unpatch_model": "trainer.patch",
}


def __getattr__(name: str) -> Any:
    """Imports wait for the first use:
    every SGLang process loads this package, with the plugin on or off.
    """
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
