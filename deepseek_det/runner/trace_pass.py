"""Traces a prompt on a runner of its own, so that no request's cache is read or changed.

It uses no CUDA graph, and wants every row, so the last layers leave none out.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F

from deepseek_det_kernels.attention.plan import Spans

from ..config.server_args import ResolvedArgs
from ..layers.residual import Residual
from ..models.model import Model
from ..scheduler.batch import ModelInputs
from ..tracing.names import WeightNames, module_of
from ..tracing.records import EMBEDDING_STAGE, LOGITS_STAGE, Trace
from ..tracing.traced_layer import Recording, TracedLayer, TracedResidual
from ..tracing.tracer import Tracer
from .lockstep import make_runner

CHUNK = 256  # tokens in a pass: each has a row of logits, and ranks do not share so few out


def _traced_model(model: Model, recording: Recording) -> Model:
    decoder = model.decoder.feeding_dspark(())
    layers = (TracedLayer.of(layer, at, recording) for at, layer in enumerate(decoder.layers))
    head_input = cast(Residual, TracedResidual(decoder.head_input, recording))
    decoder = replace(decoder, layers=tuple(layers), head_input=head_input)
    return replace(model, decoder=decoder, draft=None)


class TracePass:
    """Making one allocates its memory. `run` has collectives, so every rank calls it."""

    def __init__(self, model: Model, args: ResolvedArgs, tracer: Tracer, length: int) -> None:
        self._tracer = tracer
        self._names = WeightNames.of_table(model.weights)
        alone = args.replace(
            max_running_requests=1, disable_cuda_graph=True, enable_return_routed_experts=False
        )
        page = model.cache_specs()[0].page
        traced = _traced_model(model, Recording(tracer, self._names, model.config))
        self._runner = make_runner(traced, alone, -(-length // page) * page)

    def _record_stage(self, stage: str, value: torch.Tensor, weight: torch.Tensor) -> None:
        names = self._names.of(weight)
        self._tracer.record(module_of(names[0]), value, names, stage=stage)

    def run(self, input_ids: Sequence[int]) -> Trace:
        model = self._runner.model
        decoder = model.decoder
        for start in range(0, len(input_ids), CHUNK):
            token_ids = np.array(input_ids[start : start + CHUNK])
            stop = start + len(token_ids)
            self._tracer.chunk = range(start, stop)
            own_columns = F.embedding(
                torch.from_numpy(token_ids).to(model.device), decoder.embedding
            )
            self._record_stage(
                EMBEDDING_STAGE, model.parallel.gather(own_columns), decoder.embedding
            )
            spans = Spans.single(start=start, stop=stop, table_row=1)
            hidden = self._runner.run(ModelInputs(spans, token_ids, np.arange(start, stop) + 1))
            self._record_stage(LOGITS_STAGE, model.logits(hidden), decoder.head)
        return self._tracer.finish()
