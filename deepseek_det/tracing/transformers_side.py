"""Traces an unpatched transformers model, whose own modules show only the stages."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..errors import RequestError
from .records import EMBEDDING_STAGE, LOGITS_STAGE, Trace, layer_stage
from .tracer import Tracer, check_request


def _record(tracer: Tracer, name: str, layer: int | None, output: Any) -> None:
    hidden = output[0] if isinstance(output, tuple) else output
    tracer.layer = layer
    if layer is None:
        tracer.record(name, hidden[0], [f"{name}.weight"], stage=EMBEDDING_STAGE)
    else:  # which of the layer's weights are at fault cannot be told
        tracer.record(name, hidden[0], [f"{name}.*"], stage=layer_stage(layer))
    tracer.layer = None


class TransformersSide:
    def __init__(self, model: Any) -> None:
        self._model = model

    def trace(
        self, input_ids: Sequence[int], positions: Sequence[int] = (), operation: str | None = None
    ) -> Trace:
        model = self._model
        config = model.config.get_text_config()
        check_request(input_ids, positions, config.vocab_size, config.max_position_embeddings)
        layers = getattr(model.get_decoder(), "layers", None)
        if layers is None:
            raise RequestError(f"{type(model).__name__} has no decoder layers that can be traced")
        embedding = model.get_input_embeddings()
        names = {module: name for name, module in model.named_modules()}
        tracer = Tracer(positions, operation)
        tracer.chunk = range(len(input_ids))
        with ExitStack() as hooks, torch.no_grad():
            for layer, module in [(None, embedding), *enumerate(layers)]:
                record = partial(_record, tracer, names[module], layer)
                hooks.enter_context(
                    module.register_forward_hook(lambda _, x, out, record=record: record(out))
                )
            batch = torch.tensor([list(input_ids)], device=embedding.weight.device)
            logits = model(input_ids=batch, use_cache=False).logits[0]
        tracer.record("lm_head", logits, ["lm_head.weight"], stage=LOGITS_STAGE)
        return tracer.finish()

    def weight_digests(self, names: Sequence[str]) -> dict[str, str]:
        """Return none: transformers may have renamed, stacked or dequantized its tensors."""
        return {}
