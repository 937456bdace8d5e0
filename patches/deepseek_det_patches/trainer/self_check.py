"""Checks by behaviour that the patch is what computes: once on a small twin, and in every pass."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from deepseek_det.errors import StartupError
from deepseek_det.models.synthetic import CONFIGS

from .conventions import cache_name

TOKENS = 6
CACHED_TOKENS = 4
CHOSEN_KEYS = 3
# Classes with no small config of their own.
KIN = {
    "GlmMoeDsaForCausalLM": "DeepseekV32ForCausalLM",
    "Glm4MoeLiteForCausalLM": "DeepseekV3ForCausalLM",
}


class ModulesRun:
    """The patched modules that have run in each thread's current pass."""

    def __init__(self) -> None:
        self._ran: dict[int, list[str]] = {}

    @property
    def names(self) -> list[str]:
        return self._ran.setdefault(threading.get_ident(), [])

    def expect(self, names: Iterable[str]) -> None:
        ran = set(self.names)
        for name in names:
            if name not in ran:
                raise StartupError(
                    f"the patch did not compute {name}: its forward was replaced or skipped "
                    "after patch_model; undo the patch, and apply it last"
                )


def _small_twin(kind: Any) -> Any:
    name = KIN.get(kind.__name__, kind.__name__)
    values = next(item for item in CONFIGS.values() if item["architectures"] == [name])
    values = {key: copy.deepcopy(value) for key, value in values.items() if key != "model_type"}
    if "index_topk" in values:
        values["index_topk"] = CHOSEN_KEYS
    if "text_config" in values:  # Engram would need a checkpoint
        values["engram_layer_ids"] = []
    return kind(kind.config_class.from_dict(values | {"num_hidden_layers": 2})).float()


def _fault(twin: Any, forwards: Any) -> str | None:
    ids = torch.arange(2, 2 + TOKENS)[None]
    name = cache_name(twin.model)
    with torch.no_grad():
        whole = twin.eval()(ids).logits
        if not torch.equal(whole, forwards.direct_logits(ids)):
            return "its loop over the layers does arithmetic of its own"
        if forwards.takes_cache:
            cache = twin(ids[:, :CACHED_TOKENS], use_cache=True)[name]
            continued = twin(ids[:, CACHED_TOKENS:], **{name: cache}).logits
            if not torch.equal(continued, whole[:, CACHED_TOKENS:]):
                return "a pass that continues from a cache differs from a whole one"
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    logits: Tensor = twin.train()(ids, use_cache=False).logits
    if not torch.equal(logits, whole):
        return "train mode changes the result"
    logits.sum().backward()
    if forwards.modules_run.names.count("model.layers.0") != 2:
        return "gradient checkpointing does not recompute a layer"
    return None


@contextmanager
def _true_float32() -> Iterator[None]:
    """A trainer on a GPU may have lowered the precision of the CPU's products too."""
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    settings.fp32_precision = "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def check_transformers(kind: Any, patch: Callable[[Any], Any]) -> None:
    """Refuse a release of transformers that runs a model of this class in some new way.

    `patch` patches a model, and returns its `Forwards`.
    """
    import transformers

    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        _true_float32(),
        warnings.catch_warnings(action="ignore"),  # the twin is not the caller's concern
        torch.autocast("cpu", enabled=False),
    ):
        try:
            twin = _small_twin(kind)
            fault = _fault(twin, patch(twin))
        except Exception as error:  # a changed interface may fail in any way
            fault = f"{type(error).__name__}: {error}"
    if fault:
        raise StartupError(
            f"the patch cannot follow {kind.__name__} in transformers {transformers.__version__} "
            f"({fault}); install a release that is tested"
        )
