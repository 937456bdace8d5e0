"""Launches a batch on the device, without waiting for it."""

from dataclasses import dataclass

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


class Runner:
    """Owns the KV pool and all that points into it; dropping a runner frees them and leaves the weights."""

    def __init__(self, model: Model, args: ServerArgs, slots: int, sequences: int, graphs: bool) -> None:
        self.model, config, device = model, model.config, model.device
        noted = config.experts.routing.top_k if config.experts and args.enable_return_routed_experts else 0
        positions = min(slots, len(model.rotary.table))
        self.pool = KvPool(model.attention, config.layers, slots, sequences, positions, model.dtype, device, noted)
        self.backend = backend_class(str(args.attention_backend))(
            model.attention, self.pool.table, model.dtype, args.enable_deterministic_inference
        )
        largest = min(sequences, args.cuda_graph_max_bs)
        self.graphs = DecodeGraphs(largest, config.hidden_size, model.dtype, device) if graphs else None
        self.last_tokens = torch.zeros(sequences + 1, dtype=torch.int32, device=device)  # by table row
        self.logit_rows = max(LOGIT_ELEMENTS // config.vocab_size, 1)

    def forward(self, spans: Spans, token_ids: np.ndarray, slots: np.ndarray) -> tuple[Tensor, bool]:
        """Hidden states for the tokens of `spans`, and whether a graph computed them."""
        count = len(token_ids)
        owners, steps = unroll(spans.counts)
        inputs = np.stack([token_ids, spans.positions[owners] + steps, slots, spans.table_rows[owners]])
        size = self.graphs.padded_size(count) if self.graphs and count == len(spans.counts) else None
        if self.graphs and size:
            inputs = np.concatenate([inputs, np.zeros((4, size - count), inputs.dtype)], 1)
            spans, upload = Spans(np.arange(size), np.ones(size, int), inputs[1], inputs[3]), self.graphs.uploader()
        else:
            upload = Uploader(self.model.device)
        ids, positions, own_slots, table_rows = upload(*inputs)
        expanded = self.backend.method(spans) is AttnForwardMethod.MHA
        key_cells = None
        if expanded:
            owners, steps = unroll(spans.positions + spans.counts)
            key_cells = tuple(upload(spans.table_rows[owners], steps))
        self.pool.table[table_rows, positions] = own_slots
        planned = (
            self.backend.plan_expanded(spans, upload) if expanded else self.backend.plan(spans, upload, bool(size))
        )

        def run() -> Tensor:
            model, key_slots = self.model, self.pool.table[key_cells] if key_cells else None
            step = PagedStep(model.ops, self.pool, model.rotary, positions, own_slots, planned, key_slots)
            return model.decoder.forward(
                model.ops, step, torch.where(ids == IN_FLIGHT, self.last_tokens[table_rows], ids)
            )

        if self.graphs and size:
            return self.graphs.run(upload, size, run)[:count], True
        return run(), False

    def launch(self, batch: Batch) -> Launched:
        upload = Uploader(self.model.device)
        for table_row, cached in batch.prefixes:
            if cached:
                self.pool.table[table_row, : len(cached)] = upload(np.asarray(cached))[0]
        token_ids, slots, layout, rows, picked = ints(), ints(), [], [], []
        for request, start, stop, logits in batch.chunks:
            if logits:
                rows += [Row(request, position + 1) for position in logits]
                picked += range(len(slots) + logits.start - start, len(slots) + logits.stop - start)
            layout.append((stop - start, start, request.table_row))
            token_ids.extend(request.tokens[start:stop] or (IN_FLIGHT,))
            slots.extend(request.slots[start:stop])
        counts, positions, table_rows = np.array(layout).T
        spans = Spans(offsets(counts)[:-1], counts, positions, table_rows)
        hidden, graphed = self.forward(spans, np.asarray(token_ids), np.asarray(slots))

        if 0 < len(picked) < len(hidden):
            hidden = hidden[upload(np.array(picked))[0]]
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
