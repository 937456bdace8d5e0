"""`patch_model`.

It replaces `forward` on the model's own modules, so their parameters and hooks stay as they are.
"""

import logging
import os
from functools import cache
from typing import Any, Self

import torch
from torch import nn

from deepseek_det.config.fingerprint import fingerprint
from deepseek_det.config.libraries import untested_libraries
from deepseek_det.errors import StartupError

from .adapters import without_peft
from .compressed.names import module_names
from .conventions import uses_hub_kernels
from .forwards import Forwards
from .quantized.quantizer import Quantizer
from .self_check import check_transformers
from .side import TrainerSide
from .support import own_class, read_model

logger = logging.getLogger(__name__)


class ModelPatch:
    """What `patch_model` returns. As a context manager it undoes the patch at the end."""

    def __init__(
        self,
        model: Any,
        attention_backend: str | None,
        dtype: torch.dtype | None,
        context_length: int | None,
        quantizer: Quantizer | None = None,
    ) -> None:
        self._model = model
        self._forwards = Forwards(model, attention_backend, dtype, context_length, quantizer)
        self._patched = list(self._forwards.by_module)
        # Nothing is changed until nothing can fail.
        self._had_hub_kernels = uses_hub_kernels(model)
        if self._had_hub_kernels:
            model.reset_kernels()
        self._hooks = [
            model.register_forward_pre_hook(self._before_pass),
            model.register_forward_hook(self._after_pass),
        ]
        for module, forward in self._forwards.by_module.items():
            vars(module)["forward"] = forward
        vars(model)["_deepseek_det_patch"] = self

    @property
    def fingerprint(self) -> str:
        """Equal to a server's when the two compute the same bits from the same weights."""
        return fingerprint(self.fingerprint_parts)

    @property
    def fingerprint_parts(self) -> dict[str, Any]:
        return dict(self._forwards.numerics().fingerprint_parts)

    @property
    def attention_backend(self) -> str:
        return self._forwards.numerics().backend

    def side(self, wrapped: nn.Module) -> TrainerSide:
        """Return what `locate` traces. `wrapped` is the model as the trainer calls it."""
        return TrainerSide(wrapped, self._model, self._forwards)

    def undo(self) -> None:
        """Give the model its own arithmetic back. A second call does nothing."""
        if not self._patched:
            return
        del vars(self._model)["_deepseek_det_patch"]
        for hook in self._hooks:
            hook.remove()
        while self._patched:
            vars(self._patched.pop()).pop("forward", None)
        if self._had_hub_kernels:
            self._model.use_kernels = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def _before_pass(self, model: nn.Module, inputs: Any) -> None:
        self._forwards.modules_run.names.clear()

    def _after_pass(self, model: nn.Module, inputs: Any, output: Any) -> None:
        self._forwards.modules_run.expect(["model", "lm_head"])


@cache
def _check_once(kind: type) -> None:
    for notice in untested_libraries(["torch", "transformers"]):
        logger.warning("%s", notice)
    check_transformers(kind, lambda twin: ModelPatch(twin, None, None, None)._forwards)


def patch_model(
    model: nn.Module,
    attention_backend: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    context_length: int | None = None,
    quantize_like: str | os.PathLike[str] | None = None,
) -> ModelPatch:
    """Make a transformers model compute what a deterministic server does, bit for bit.

    The options are the server's flags of the same names. With a `dtype`, weights are rounded to it
    on each pass. With `quantize_like`, the path of the served checkpoint, they are then quantized
    as that is. A refusal is a StartupError, and leaves the model as it was.
    """
    model = without_peft(model)
    if "_deepseek_det_patch" in vars(model):
        raise StartupError("the model is already patched; call unpatch_model first")
    names = module_names(model, read_model(model))
    _check_once(own_class(model))
    quantizer = None if quantize_like is None else Quantizer(quantize_like, names)
    return ModelPatch(model, attention_backend, dtype, context_length, quantizer)


def require_equal_numerics(engine: dict[str, Any], trainer: dict[str, Any]) -> None:
    """Refuse two sets of fingerprint parts that differ, and name the part."""
    for name in ("quantization", *trainer):  # it changes `model` too, and says more
        if engine[name] != trainer[name]:
            advice = "; give the served checkpoint as quantize_like" * (name == "quantization")
            raise StartupError(
                f"the gap would not be 0: the engine's {name} is {engine[name]}, "
                f"and the trainer's is {trainer[name]}{advice}"
            )


def unpatch_model(model: nn.Module) -> None:
    """Undo `patch_model`, on the model or on a deep copy of it.

    An unpatched model is left alone.
    """
    for module in model.modules():  # PEFT may have wrapped it
        if patch := vars(module).get("_deepseek_det_patch"):
            patch.undo()
