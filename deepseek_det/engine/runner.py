"""Launches a batch on the device, without waiting for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention_plan import Spans, unroll

from ..attention.backend import offsets
from ..attention.registry import backend_class
from ..layers.step import AttnForwardMethod
from ..server_args import ServerArgs
from .graphs import DecodeGraphs
from .kv_pool import KvPool, PagedStep
from .model import Model
from .radix_cache import ints
from .request import IN_FLIGHT, Batch, Request
from .sampler import Row, Sampled, sample
from .transfer import Uploader, download

LOGIT_ELEMENTS = 2**26  # logits held at a time
# Unwanted rows from which it pays to plan the last layer apart.
SPARED_ROWS = {"cuda": 1024, "cpu": 32}


@dataclass
class Launched:
    batch: Batch
    sampled: list[Sampled]
    experts: list[tuple[Request, Tensor]]
    graphed: bool
    done: torch.cuda.Event | None

    def wait(self) -> None:
        if self.done is not None:
            self.done.synchronize()


def noted_experts(model: Model, args: ServerArgs) -> int:
    """How many expert ids the pool keeps for each slot and layer."""
    experts = model.config.experts
    return experts.routing.top_k if experts and args.enable_return_routed_experts else 0


class Runner:
    """Owns the KV pool and all that points into it; dropping a runner frees them and leaves the weights."""

    def __init__(self, model: Model, args: ServerArgs, slots: int, sequences: int, graphs: bool) -> None:
        self.model, config, device = model, model.config, model.device
        positions = min(slots, len(model.rotary.table))
        layers, noted = len(model.decoder.layers), noted_experts(model, args)
        self.pool = KvPool(model.attention, layers, slots, sequences, positions, model.dtype, device, noted)
        self.backend = backend_class(str(args.attention_backend))(
            model.attention, self.pool.table, model.dtype, args.enable_deterministic_inference
        )
        largest = min(sequences, args.cuda_graph_max_bs)
        self.graphs = DecodeGraphs(largest, config.hidden_size, model.dtype, device) if graphs else None
        self.last_tokens = torch.zeros(sequences + 1, dtype=torch.int32, device=device)  # by table row
        self.logit_rows = max(LOGIT_ELEMENTS // config.vocab_size, 1)

    def _step(
        self, spans: Spans, positions: Tensor, slots: Tensor, upload: Uploader, graphed: bool
    ) -> Callable[[], PagedStep]:
        """Plans at once. What the result does when it is called belongs in a graph."""
        key_cells = None
        if self.backend.method(spans) is AttnForwardMethod.MHA:
            owners, steps = unroll(spans.positions + spans.counts)
            key_cells = tuple(upload(spans.table_rows[owners], steps))
        planned = self.backend.plan_expanded(spans, upload) if key_cells else self.backend.plan(spans, upload, graphed)
        make = partial(PagedStep, self.model.ops, self.pool, self.model.rotary, positions, slots, planned)
        return lambda: make(self.pool.table[key_cells] if key_cells else None)

    def forward(
        self, spans: Spans, token_ids: np.ndarray, slots: np.ndarray, wanted: Spans | None = None
    ) -> tuple[Tensor, bool]:
        """Hidden states for the tokens of `spans`, or for the `wanted` ones, and whether a graph computed them."""
        count = len(token_ids)
        owners, steps = unroll(spans.counts)
        inputs = np.stack([token_ids, spans.positions[owners] + steps, slots, spans.table_rows[owners]])
        size = self.graphs.padded_size(spans) if self.graphs and self.backend.fits_graph(spans) else None
        if self.graphs and size:
            inputs = np.concatenate([inputs, np.zeros((4, size - count), inputs.dtype)], 1)
            spans, upload = Spans(np.arange(size), np.ones(size, int), inputs[1], inputs[3]), self.graphs.uploader()
        else:
            upload = Uploader(self.model.device)
        ids, positions, own_slots, table_rows = upload(*inputs)
        self.pool.table[table_rows, positions] = own_slots
        step = self._step(spans, positions, own_slots, upload, bool(size))

        def run(narrow: Callable[[], tuple[PagedStep, Tensor]] | None = None) -> Tensor:
            known = torch.where(ids == IN_FLIGHT, self.last_tokens[table_rows], ids)
            return self.model.decoder.forward(self.model.ops, step(), known, narrow)

        if self.graphs and size:
            hidden = self.graphs.run(upload, size, run)[:count]
        elif wanted and self._can_spare(count - int(wanted.counts.sum())):
            return run(partial(self._narrowed, wanted, positions, own_slots)), False
        else:
            hidden = run()
        return hidden[self._rows(wanted)] if wanted else hidden, bool(size)

    def _can_spare(self, rows: int) -> bool:
        return rows >= SPARED_ROWS[self.model.device.type] and not self.pool.experts.shape[2]

    def _rows(self, spans: Spans) -> Tensor:
        owners, steps = unroll(spans.counts)
        return Uploader(self.model.device)(spans.tokens[owners] + steps)[0]

    def _narrowed(self, wanted: Spans, positions: Tensor, slots: Tensor) -> tuple[PagedStep, Tensor]:
        rows, packed = self._rows(wanted), wanted._replace(tokens=offsets(wanted.counts)[:-1])
        return self._step(packed, positions[rows], slots[rows], Uploader(self.model.device), False)(), rows

    def launch(self, batch: Batch) -> Launched:
        upload = Uploader(self.model.device)
        for table_row, cached in batch.prefixes:
            if cached:
                self.pool.table[table_row, : len(cached)] = upload(np.asarray(cached))[0]
        token_ids, slots, layout, rows, scored = ints(), ints(), [], [], []
        for request, start, stop, logits in batch.chunks:
            if logits:
                rows += [Row(request, position + 1) for position in logits]
                scored.append((len(slots) + logits.start - start, len(logits), logits.start, request.table_row))
            layout.append((stop - start, start, request.table_row))
            token_ids.extend(request.tokens[start:stop] or (IN_FLIGHT,))
            slots.extend(request.slots[start:stop])
        counts, positions, table_rows = np.array(layout).T
        spans = Spans(offsets(counts)[:-1], counts, positions, table_rows)
        wanted = None  # which means all
        if len(rows) < len(slots):
            wanted = Spans(*np.array(scored or [(0, 1, *layout[0][1:])]).T)  # no kernel takes an empty step
        hidden, graphed = self.forward(spans, np.asarray(token_ids), np.asarray(slots), wanted)

        sampled = []
        for start in range(0, len(rows), self.logit_rows):
            part, ops = slice(start, start + self.logit_rows), self.model.ops
            sampled.append(
                sample(ops, self.model.decoder.logits(ops, hidden[part]), rows[part], self.last_tokens, upload)
            )
        experts = self._routed_experts(batch, upload)
        done = torch.cuda.current_stream().record_event() if self.model.device.type == "cuda" else None
        return Launched(batch, sampled, experts, graphed, done)

    def _routed_experts(self, batch: Batch, upload: Uploader) -> list[tuple[Request, Tensor]]:
        found, experts = [], self.model.config.experts
        for request, _, stop, _ in batch.chunks:
            if experts and request.job.return_routed_experts and request.experts_reported < stop:
                slots, layers = upload(
                    np.asarray(request.slots[request.experts_reported : stop]), np.array(experts.layers)
                )
                found.append((request, download(self.pool.experts[slots][:, layers])))
                request.experts_reported = stop
        return found
