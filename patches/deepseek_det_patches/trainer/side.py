"""A patched model as a side of `locate`. The pass goes through the model's own call."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn

from deepseek_det.config.fingerprint import fingerprint
from deepseek_det.distributed.parallel import Parallel
from deepseek_det.models.families import build_decoder, family_of
from deepseek_det.tracing.records import EMBEDDING_STAGE, LOGITS_STAGE, Trace
from deepseek_det.tracing.tracer import Tracer, check_request
from deepseek_det.weights.hashing import tensor_digests
from deepseek_det.weights.loader import load_weights
from deepseek_det.weights.names import EMBEDDING, HEAD, SCALES, stacked_place
from deepseek_det.weights.table import WeightTable
from deepseek_det.weights.tensor_source import TensorSource

from .compressed.engram import EngramTables
from .forwards import Forwards
from .quantized.quantizer import FP4_SCALES, MX_SCALES, MX_VALUES
from .updates import merged_weights


class TrainerSide:
    def __init__(self, wrapped: nn.Module, model: Any, forwards: Forwards) -> None:
        self._wrapped = wrapped
        self._model = model
        self._forwards = forwards

    def trace(
        self, input_ids: Sequence[int], positions: Sequence[int] = (), operation: str | None = None
    ) -> Trace:
        numerics = self._forwards.numerics()
        config = numerics.config
        check_request(input_ids, positions, config.vocab_size, numerics.context_length)
        tracer = Tracer(positions, operation)
        tracer.chunk = range(len(input_ids))
        head = EMBEDDING if config.tied_embeddings else HEAD
        published = {own: name for name, own in self._forwards.module_names.items()}
        outside_layers = [
            ("model.embed_tokens", EMBEDDING, EMBEDDING_STAGE),
            ("model.norm", "model.norm.weight", ""),
            ("lm_head", head, LOGITS_STAGE),
        ]
        with ExitStack() as undoing, torch.no_grad():
            for name, weight, stage in outside_layers:

                def record(
                    module: nn.Module,
                    inputs: Any,
                    out: Tensor,
                    weight: str = published.get(weight, weight),
                    stage: str = stage,
                ) -> None:
                    tracer.record(weight.removesuffix(".weight"), out[0], [weight], stage=stage)

                undoing.enter_context(self._model.get_submodule(name).register_forward_hook(record))
            undoing.callback(setattr, self._forwards, "tracer", None)
            self._forwards.tracer = tracer
            batch = torch.tensor([list(input_ids)], device=numerics.device)
            self._wrapped(input_ids=batch, use_cache=False)
        trace = tracer.finish(fingerprint(numerics.fingerprint_parts))
        served = self._served_table().placements
        for item in trace.operations:  # an MXFP4 master is served as two tensors
            item.weights = [
                name + suffix
                for name in item.weights
                for suffix in (("",) if name in served else (MX_VALUES, MX_SCALES))
            ]
        return trace

    def _served_table(self) -> WeightTable:
        """Return a server's table of this model, without memory."""
        numerics = self._forwards.numerics()
        table = WeightTable(numerics.dtype, torch.device("meta"))
        if self._forwards.quantizer and numerics.keeps_fp8:
            table.stays_fp8 = self._forwards.quantizer.fp8_names.__contains__
        build_decoder(numerics.config, table)
        return table

    def weight_digests(self, names: Sequence[str]) -> dict[str, str]:
        """Load the tensors as a server would, one at a time, and hash them."""
        numerics = self._forwards.numerics()
        table = self._served_table()
        # An FP4 matrix's scales are sent with it.
        matrices = (re.sub(rf"\.{FP4_SCALES}$", ".weight", name) for name in names)
        own = [self._forwards.module_names.get(name, name) for name in matrices]
        wanted = {*own, *(place.stack for name in own if (place := stacked_place(name)))}
        pairs = merged_weights(self._model)
        sent = {name: x.detach() for name, x in pairs if name.removesuffix(SCALES) in wanted}
        source = TensorSource(
            family_of(numerics.config).rename_tensors(sent, numerics.config, table)
        )
        digests: dict[str, str] = {}
        for name in table.placements.keys() & source.tensors.keys() & set(names):
            loaded = WeightTable(numerics.dtype, numerics.device)
            for piece, format, _ in table.placements[name]:
                loaded.allocate([piece], format)
            load_weights(loaded, source, progress=False)
            digests |= tensor_digests(loaded, Parallel(), [name])
        for name in table.frozen & set(names):  # Engram's tables are hashed in their files
            (placement,) = table.placements[name]
            mapped = cast(EngramTables, self._forwards.engram_tables).tensors[name]
            in_file = WeightTable(numerics.dtype, numerics.device)
            rows = mapped.to(cast(Tensor, placement.target).dtype)
            in_file.placements[name] = [placement._replace(target=rows)]
            digests |= tensor_digests(in_file, Parallel(), [name])
        return digests
