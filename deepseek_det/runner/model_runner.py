"""A step on the device: `prepare`, `forward`, then `sample`. None of them waits for the device."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans, offsets, unroll
from deepseek_det_kernels.formats import History
from deepseek_det_kernels.transfer import Uploader, download

from ..attention.backend import pad_rows
from ..attention.compressed import CompressedBackend
from ..attention.registry import make_backend
from ..attention.sparse import SparseBackend
from ..cache.pool import KvPool
from ..config.server_args import ResolvedArgs
from ..layers.step import AttnForwardMethod, WantedRows
from ..models.model import Model
from ..sampling.grammars import Masks
from ..sampling.sampler import sample
from ..sampling.sites import Draws, SampleSites
from ..scheduler.batch import Batch, ModelInputs, StepResult
from ..scheduler.request_table import IN_FLIGHT
from .draw_graphs import DrawGraphs
from .forward_batch import PIECEWISE, ForwardBatch, GraphKey, PagedStep
from .graphs import Graphs

LOGIT_ELEMENTS = 2**26  # logits held at a time
SPARED_ROWS = {"cuda": 1024, "cpu": 32}  # unwanted rows from which the last layer leaves them out


def padding(positions: np.ndarray) -> ModelInputs:
    """Decodes that read and write only what belongs to padding."""
    zeros = np.zeros_like(positions)
    spans = Spans(np.arange(len(zeros)), counts=zeros + 1, positions=positions, table_rows=zeros)
    return ModelInputs(spans, token_ids=zeros, slots=zeros)


class PendingResult(NamedTuple):
    result: StepResult
    done: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        return self.result


class ModelRunner:
    """Owns the KV pool and all that points into it. Dropping a runner leaves only the weights."""

    draft: "ModelRunner"  # if the model has a draft model. The two share the page table.
    all_hidden: Tensor  # of the last forward pass, if a prediction layer reads them

    def __init__(
        self, model: Model, args: ResolvedArgs, slots: int, page_table: Tensor | None = None
    ) -> None:
        self.model = model
        self._keeps_experts = args.enable_return_routed_experts
        rows = args.max_running_requests
        self.positions = min(slots, len(model.rotary.table))
        specs = model.cache_specs(self._keeps_experts)
        self.pool = KvPool(specs, slots, rows, self.positions, model.device, page_table)
        self.backend = make_backend(args, model.attention, self.pool.table, model.dtype, model.ops)
        self.graphs = None if args.disable_cuda_graph else Graphs(model, args)
        if model.attention.indexer:
            graph_tokens = self.graphs.whole_sizes[-1] if self.graphs else 0
            self.backend = SparseBackend(self.backend, model.ops.choose_keys, graph_tokens)
        self.last_tokens = torch.zeros(rows + 1, dtype=torch.int32, device=model.device)
        self.logit_rows = max(LOGIT_ELEMENTS // model.config.vocab_size, 1)
        lead = 1 if model.decoder.mixer else 0
        self._history = History(self.pool.table, self.pool.token_ids, lead)
        self.draw_graphs = None
        if self.graphs:
            self.draw_graphs = DrawGraphs(model, self.graphs, self._history, self.last_tokens)
        self._stream = None
        if model.device.type == "cuda":
            self._stream = torch.cuda.current_stream(model.device)
        self._keeps_hidden = bool(model.draft and model.draft.decoder.mixer)
        if model.draft:
            draft_args = args.replace(enable_return_routed_experts=False)
            self.draft = self._draft_runner(model.draft, draft_args, slots)

    def _draft_runner(self, model: Model, args: ResolvedArgs, slots: int) -> "ModelRunner":
        return ModelRunner(model, args, slots, self.pool.table)

    def warm_up(self, size: int) -> None:
        """Before graphs of this size are captured, do what a capture could not."""

    def keep_step(self) -> None:
        """At the end of a step of DP attention, join the passes that other ranks still run."""

    def prepare(self, inputs: ModelInputs) -> ForwardBatch:
        """Upload the step and plan its attention. Its slots enter the page table, now or later."""
        upload = Uploader(self.model.device)
        for table_row, slots in inputs.prefixes:
            if len(slots):
                self.pool.table[table_row, : len(slots)] = upload(slots)[0]
        spans = inputs.spans
        batch = self._for_a_graph(inputs) or self.upload(inputs)

        wanted = inputs.wanted
        if wanted is None:
            return batch
        if not len(wanted.counts):  # no kernel takes an empty step
            wanted = spans.each().take(slice(1))
        rows = wanted.each().tokens
        batch = replace(batch, wanted_rows=upload(rows)[0])
        spared = batch.size - len(rows)
        needs_all = self._keeps_experts or self._keeps_hidden
        if batch.graph_key or needs_all or spared < SPARED_ROWS[self.model.device.type]:
            return batch
        packed = wanted._replace(tokens=offsets(wanted.counts)[:-1])
        last_layer = self.upload(ModelInputs(packed, inputs.token_ids[rows], inputs.slots[rows]))
        return replace(batch, last_layer=last_layer)

    def _for_a_graph(self, inputs: ModelInputs) -> ForwardBatch | None:
        """A whole graph if there is one for the step, or else pieces with attention between."""
        graphs = self.graphs
        spans = inputs.spans
        if graphs is None:
            return None
        if (size := graphs.whole_size(spans)) and self.backend.fits_graph(spans):
            batch = self.upload(inputs, size)
            if batch.graph_key in graphs:
                return batch
        size = graphs.piecewise_size(spans)
        if size and self.backend.method(spans) is AttnForwardMethod.MLA:
            return self.upload(inputs, size, piecewise=True)
        return None

    def upload(
        self, inputs: ModelInputs, graph_size: int | None = None, piecewise: bool = False
    ) -> ForwardBatch:
        spans = inputs.spans
        each = spans.each()
        columns = [inputs.token_ids, each.positions, inputs.slots, each.table_rows]
        upload = Uploader(self.model.device)
        graph_key = None
        if self.graphs and graph_size:
            columns = [pad_rows(column, graph_size) for column in columns]
            static_upload = self.graphs.uploader()
            token_ids, positions, slots, table_rows = static_upload(*columns)
            graph_key = GraphKey(graph_size, PIECEWISE)
            if not piecewise:
                upload = static_upload
                ones = np.ones(graph_size, int)
                spans = Spans(np.arange(graph_size), ones, columns[1], table_rows=columns[3])
        else:
            token_ids, positions, slots, table_rows = upload(*columns)
        if graph_key is None or self.backend.plans_from_table:
            self.pool.table[table_rows, positions] = slots

        key_slots = None
        graphed = bool(graph_size) and not piecewise
        if self.backend.method(spans) is AttnForwardMethod.MHA:
            owners, key_positions = unroll(spans.stops)
            key_slots = self.pool.table[tuple(upload(spans.table_rows[owners], key_positions))]
            plan = self.backend.plan_expanded(spans, upload)
        elif isinstance(self.backend, CompressedBackend):
            plan = self.backend.plan_windows(spans, inputs.window_pages, upload, graphed)
        else:
            plan = self.backend.plan(spans, upload, graphed)
        if graph_size and not piecewise:
            graph_key = GraphKey(graph_size, plan.graph_key)
        return ForwardBatch(
            size=len(inputs.token_ids),
            token_ids=token_ids,
            positions=positions,
            slots=slots,
            table_rows=table_rows,
            attention=plan,
            key_slots=key_slots,
            graph_key=graph_key,
        )

    def forward(self, batch: ForwardBatch, previous: Tensor | None = None) -> Tensor:
        """The wanted rows' hidden states, valid until the next call.

        A prediction layer reads `previous`, a hidden state for each token.
        """
        if self.graphs and batch.graph_key:
            hidden = self.graphs.replay(batch, previous)
        else:
            hidden = self.run_model(batch, previous)
        if self._keeps_hidden:
            self.all_hidden = hidden
        if batch.wanted_rows is None or batch.last_layer:
            return hidden
        return hidden[batch.wanted_rows]

    def run_model(self, batch: ForwardBatch, previous: Tensor | None) -> Tensor:
        model = self.model
        last_draws = self.last_tokens[batch.table_rows]
        token_ids = torch.where(batch.token_ids == IN_FLIGHT, last_draws, batch.token_ids)
        self.pool.token_ids[batch.slots] = token_ids
        if batch.graph_key:  # here it costs the host nothing
            self.pool.table[batch.table_rows, batch.positions] = batch.slots
        steps = [PagedStep(model, batch, cache) for cache in self.pool.layers]
        if batch.last_layer and batch.wanted_rows is not None:
            narrowed = PagedStep(model, batch.last_layer, self.pool.layers[-1])
            steps[-1].wanted = WantedRows(batch.wanted_rows, narrowed)
        return model.decoder.forward(steps, token_ids, previous)

    def store(self, batch: ForwardBatch, token_ids: Tensor, previous: Tensor) -> None:
        """Keep a prediction layer's keys for the served model's batch, and compute no more."""
        real = slice(batch.size)
        batch = replace(batch, positions=batch.positions[real], slots=batch.slots[real])
        step = PagedStep(self.model, batch, self.pool.layers[0])
        self.model.decoder.store(step, token_ids, previous)

    def draw(self, sites: SampleSites, hidden: Tensor, masks: Masks | None = None) -> list[Draws]:
        if self.draw_graphs and not masks and (plain := self.draw_graphs.draw(sites, hidden)):
            return [plain]
        model = self.model
        draws = []
        for start in range(0, sites.size, self.logit_rows):
            part = slice(start, start + self.logit_rows)
            logits = model.logits(hidden[part])
            own_sites = sites.take(part)
            own_masks = masks and masks.take(part)
            draws.append(
                sample(model.ops, logits, own_sites, self._history, self.last_tokens, own_masks)
            )
            del logits  # or two slabs would be held at once
        return draws

    def pending(self, draws: list[Draws], experts: np.ndarray | None = None) -> PendingResult:
        """Valid once the device has done all that was launched so far."""
        done = None if self._stream is None else self._stream.record_event()
        return PendingResult(StepResult(draws, experts), done)

    def sample(self, batch: Batch, hidden: Tensor, masks: Masks | None = None) -> PendingResult:
        draws = self.draw(batch.sites, hidden, masks)
        experts = None
        if len(batch.expert_slots):
            (slots,) = Uploader(self.model.device)(batch.expert_slots)
            experts = download(self.pool.routed_experts(slots))
        return self.pending(draws, experts)
