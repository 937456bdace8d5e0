"""The server's arithmetic inside other programs.

The names below are the package's whole public API.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .torch_ops import batch_invariant, disable_batch_invariant, enable_batch_invariant
    from .trainer.logprobs import token_logprobs
    from .trainer.patch import ModelPatch, patch_model, unpatch_model

__all__ = [
    "ModelPatch",
    "batch_invariant",
    "disable_batch_invariant",
    "enable_batch_invariant",
    "patch_model",
    "token_logprobs",
    "unpatch_model",
]


def __getattr__(name: str) -> Any:
    """Imports wait for the first use:
    every SGLang process loads this package, with the plugin on or off.
    """
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = (
        "torch_ops"
        if "invariant" in name
        else "trainer.logprobs"
        if name == "token_logprobs"
        else "trainer.patch"
    )
    return getattr(importlib.import_module(f".{home}", __name__), name)
