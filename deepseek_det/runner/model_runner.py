"""A step on the device: `agree`, `prepare`, `forward`, then `sample`. None waits for the device."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans, unroll
from deepseek_det_kernels.compressed_format import RUN_START, RUN_STOP, SHORT_RUN, Places
from deepseek_det_kernels.formats import History, StepTokens
from deepseek_det_kernels.transfer import Uploader, download

from ..attention.backend import AttentionPlan, pad_rows, padded_decodes
from ..attention.places import token_places
from ..attention.registry import make_backend
from ..cache.cone import LAST_LAYER_ALONE, Cone
from ..cache.pool import KvPool
from ..config.server_args import ResolvedArgs
from ..layers.dspark import DsparkDecoder
from ..layers.step import AttnForwardMethod, WantedRows
from ..models.model import Model
from ..sampling.grammars import Masks
from ..sampling.sampler import sample
from ..sampling.sites import Draws, SampleSites
from ..scheduler.batch import Batch, ModelInputs, StepResult
from .block_draws import BlockDraws
from .draw_graphs import DrawGraphs
from .forward_batch import PIECEWISE, ForwardBatch, GraphKey, PagedStep
from .graphs import Graphs
from .mtp_keys import MtpKeys
from .narrowing import narrowings

T = TypeVar("T")

LOGIT_ELEMENTS = 2**26  # logits held at a time
SPARED_ROWS = {"cuda": 1024, "cpu": 32}  # unwanted rows from which the last layer leaves them out


@dataclass(frozen=True)
class Pending(Generic[T]):
    """Downloads that are valid once the device has reached an event."""

    value: T
    done: torch.cuda.Event | None

    def wait(self) -> T:
        if self.done is not None:
            self.done.synchronize()
        return self.value


class ModelRunner:
    """Owns the KV pool and all that points into it. Dropping a runner leaves only the weights."""

    draft: "ModelRunner"  # if the model has a draft model
    all_hidden: Tensor  # of the last forward pass, if a drafter reads them

    def __init__(
        self, model: Model, args: ResolvedArgs, slots: int, served: History | None = None
    ) -> None:
        """A draft model's runner shares the page table and the draws of the `served` one."""
        self.model = model
        self._keeps_experts = args.enable_return_routed_experts
        rows = args.max_running_requests
        self.positions = min(slots, len(model.rotary.table))
        specs = model.cache_specs(self._keeps_experts)
        table = served.table if served else None
        self.pool = KvPool(specs, slots, rows, self.positions, model.device, table)
        drawn = (
            served.drawn if served else self.pool.table.new_zeros(rows + 1, args.most_drafts + 2)
        )
        lead = 1 if model.decoder.mtp_input else 0
        self.history = History(self.pool.table, self.pool.token_ids, drawn, lead)
        self.graphs = None if args.disable_cuda_graph else Graphs(model, args)
        graph_tokens = self.graphs.whole_sizes[-1] if self.graphs else 0
        self.backend = make_backend(
            args, model.attention, self.pool.table, model.dtype, model.ops, graph_tokens
        )
        self.logit_rows = max(LOGIT_ELEMENTS // model.config.vocab_size, 1)
        self.draw_graphs: DrawGraphs | None = None
        self.block_draws: BlockDraws | None = None
        if isinstance(model.decoder, DsparkDecoder):
            self.block_draws = BlockDraws(model, self.history)
        elif self.graphs:
            self.draw_graphs = DrawGraphs(model, self.graphs, self.history)
        self._stream = None
        if model.device.type == "cuda":
            self._stream = torch.cuda.current_stream(model.device)
        self._keeps_hidden = bool(model.draft and model.draft.decoder.is_drafter)
        self.cone = Cone.of(specs)
        if model.draft and model.draft.decoder.mtp_input:  # it reads every token's output
            self.cone = LAST_LAYER_ALONE
        if model.draft:
            draft_args = args.replace(enable_return_routed_experts=False)
            self.draft = self._draft_runner(model.draft, draft_args, slots)
        self.mtp_keys: MtpKeys | None = None
        if model.draft and model.draft.decoder.mtp_input:
            store = self.draft.store_drafter_keys
            self.mtp_keys = MtpKeys(model.draft, self.draft.history, store, graph_tokens)

    def _draft_runner(self, model: Model, args: ResolvedArgs, slots: int) -> "ModelRunner":
        return ModelRunner(model, args, slots, self.history)

    def agree(self, inputs: ModelInputs) -> GraphKey | None:
        """Choose the step's CUDA graph, together with any ranks that must replay the same."""
        if self.graphs is None or inputs.idle_layers is not None:  # a graph runs every layer
            return None
        return self.graphs.choose(inputs.spans, self.backend)

    def join_other_ranks(self) -> None:
        """At the end of a step of DP attention, join the passes that other ranks still run."""

    def prepare(self, inputs: ModelInputs, graph_key: GraphKey | None = None) -> ForwardBatch:
        """Upload the step, and plan its attention."""
        upload = Uploader(self.model.device)
        for table_row, slots in inputs.prefixes:
            if len(slots):
                self.pool.table[table_row, : len(slots)] = upload(slots)[0]
            if self.backend:
                self.backend.enter_prefix(table_row, slots)
        batch = self._upload(inputs, graph_key)
        if inputs.wanted is None:
            return batch
        wanted = inputs.wanted.each().tokens
        idle = self._idle_layers(inputs, wanted, is_graphed=graph_key is not None)
        narrowed = {
            layer: (upload(rows)[0], self._upload(own, None))
            for layer, rows, own in narrowings(inputs, idle, len(self.pool.layers))
        }
        rows = np.flatnonzero(idle == 0).searchsorted(wanted) if len(wanted) else np.zeros(1, int)
        return replace(batch, wanted_rows=upload(rows)[0], narrowings=narrowed)

    def _idle_layers(self, inputs: ModelInputs, wanted: np.ndarray, is_graphed: bool) -> np.ndarray:
        """For each token, how many of the last layers' outputs are left out."""
        idle = np.ones(len(inputs.token_ids), int)
        if inputs.idle_layers is not None:
            idle = np.maximum(inputs.idle_layers, 1)
        idle[wanted] = 0
        needs_all = is_graphed or self._keeps_experts or self._keeps_hidden
        if needs_all or np.count_nonzero(idle == 1) < SPARED_ROWS[self.model.device.type]:
            idle[idle == 1] = 0
        return idle

    def _upload(self, inputs: ModelInputs, key: GraphKey | None) -> ForwardBatch:
        spans = inputs.spans
        each = spans.each()
        columns = [inputs.token_ids, each.positions, inputs.slots, each.table_rows]
        if self.pool.page > 1:
            columns.append(token_places(each, inputs.window_pages, self.pool.page))
        if self.graphs and key:
            upload: Uploader = self.graphs.uploader.rewound()
            columns = [pad_rows(column, key.tokens) for column in columns]
        else:
            upload = Uploader(self.model.device)
        uploaded = upload(*columns)
        tokens = StepTokens(*uploaded[:4])
        places = self._places(columns[4], uploaded[4], key) if self.pool.page > 1 else None
        plan, key_slots = self._plan(spans, key, tokens, upload)
        return ForwardBatch(
            size=len(inputs.token_ids),
            tokens=tokens,
            attention=plan,
            places=places,
            key_slots=key_slots,
            graph_key=key,
        )

    def _places(self, on_host: np.ndarray, tokens: Tensor, key: GraphKey | None) -> Places:
        table = self.pool.table
        if key:  # its launches must suit every step that replays it
            return Places(tokens, table, table.shape[1], has_long_run=key.shape == PIECEWISE)
        stops = on_host[:, RUN_STOP]
        longest_run = int((stops - on_host[:, RUN_START]).max())
        return Places(tokens, table, int(stops.max()), longest_run > SHORT_RUN)

    def _plan(
        self, spans: Spans, key: GraphKey | None, tokens: StepTokens, upload: Uploader
    ) -> tuple[AttentionPlan | None, Tensor | None]:
        """The attention plan and, for the MHA form, the slots of all keys."""
        backend = self.backend
        if backend is None:
            return None, None
        is_expanded = key is None and backend.method(spans) is AttnForwardMethod.MHA
        if is_expanded or backend.plans_from_table:  # they cannot wait for `enter_tokens`
            self.pool.table[tokens.table_rows, tokens.positions] = tokens.slots
        if is_expanded:
            owners, key_positions = unroll(spans.stops)
            key_slots = self.pool.table[tuple(upload(spans.table_rows[owners], key_positions))]
            return backend.plan_expanded(spans, upload), key_slots
        if key is None or key.shape == PIECEWISE:
            return backend.plan(spans, Uploader(self.model.device)), None
        return backend.plan(padded_decodes(spans, key.tokens), upload, key.shape), None

    def forward(self, batch: ForwardBatch, previous: Tensor | None = None) -> Tensor:
        """The wanted rows' hidden states, valid until the next call.

        An MTP layer reads `previous`, the served model's output for each token.
        """
        if self.graphs and batch.graph_key:
            hidden = self.graphs.replay(batch, previous)
        else:
            hidden = self.run_model(batch, previous)
        if self._keeps_hidden:
            self.all_hidden = hidden
        return hidden if batch.wanted_rows is None else hidden[batch.wanted_rows]

    def run(self, inputs: ModelInputs, previous: Tensor | None = None) -> Tensor:
        """The three stages up to the hidden states, as a drafter's pass needs them."""
        return self.forward(self.prepare(inputs, self.agree(inputs)), previous)

    def run_model(self, batch: ForwardBatch, previous: Tensor | None) -> Tensor:
        model = self.model
        model.ops.enter_tokens(batch.tokens, self.history)
        steps = []
        step_batch = batch
        token_ids = batch.tokens.ids  # none is in flight by now
        for layer, cache in enumerate(self.pool.layers):
            step = PagedStep(model, step_batch, cache, self.history, token_ids)
            if layer in batch.narrowings:
                rows, step_batch = batch.narrowings[layer]
                token_ids = token_ids[rows]
                narrowed = PagedStep(model, step_batch, cache, self.history, token_ids)
                step.wanted = WantedRows(rows, narrowed)
            steps.append(step)
        hidden = model.decoder.forward(steps, batch.tokens.ids, previous)
        if model.decoder.taps:  # DSpark's keys need no draw, so the step's graph can hold them
            self.draft.store_drafter_keys(step_batch, hidden)
        return hidden

    def store_drafter_keys(self, batch: ForwardBatch, previous: Tensor) -> None:
        """Keep a drafter's keys, from the served model's output for the batch."""
        ids = batch.tokens.ids
        steps = [PagedStep(self.model, batch, own, self.history, ids) for own in self.pool.layers]
        self.model.decoder.store(steps, ids, previous)

    def draw_block(
        self, sites: SampleSites, slots: np.ndarray, hidden: Tensor
    ) -> Pending[np.ndarray]:
        """DSpark's guesses and their confidences, as `BlockDraws.draw` gives them."""
        results = cast(BlockDraws, self.block_draws).draw(sites, slots, hidden)
        return self._pending(download(results.contiguous()))

    def draw(self, sites: SampleSites, hidden: Tensor, masks: Masks | None = None) -> list[Draws]:
        if self.draw_graphs and not masks and (plain := self.draw_graphs.draw(sites, hidden)):
            return [Draws(sites, *(download(result[: sites.size]) for result in plain))]
        return self._draw_eagerly(sites, hidden, masks)

    def _draw_eagerly(self, sites: SampleSites, hidden: Tensor, masks: Masks | None) -> list[Draws]:
        model = self.model
        draws = []
        for start in range(0, sites.size, self.logit_rows):
            part = slice(start, start + self.logit_rows)
            logits = model.logits(hidden[part])
            own_masks = masks and masks.take(part)
            draws.append(sample(model.ops, logits, sites.take(part), self.history, own_masks))
            del logits  # or two slabs would be held at once
        return draws

    def guess(self, sites: SampleSites, hidden: Tensor) -> None:
        """Draw, for the device alone to read."""
        if not (self.draw_graphs and self.draw_graphs.draw(sites, hidden)):
            self._draw_eagerly(sites, hidden, None)

    def _pending(self, value: T) -> Pending[T]:
        return Pending(value, None if self._stream is None else self._stream.record_event())

    def download_drawn(self) -> Pending[np.ndarray]:
        """A copy of the latest draws, a drafter's among them, as the next pass will read them."""
        return self._pending(download(self.history.drawn))

    def sample(
        self, batch: Batch, hidden: Tensor, masks: Masks | None = None
    ) -> Pending[StepResult]:
        draws = self.draw(batch.sites, hidden, masks)
        experts = None
        if len(batch.expert_slots):
            (slots,) = Uploader(self.model.device)(batch.expert_slots)
            experts = download(self.pool.routed_experts(slots))
        return self._pending(StepResult(draws, experts))
