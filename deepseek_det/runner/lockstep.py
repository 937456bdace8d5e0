"""The runner of a model whose tokens travel to their experts.

Every rank must then take part in every forward pass, with requests or without. NCCL also asks that
all replay graphs of the same capture, or that none does. So before a pass the ranks make offers,
and each draws the same conclusion from them.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..config.server_args import ResolvedArgs
from ..distributed.dispatch import Dispatcher
from ..layers.step import AttnForwardMethod
from ..models.model import Model
from ..scheduler.batch import ModelInputs
from .forward_batch import PIECEWISE, ForwardBatch, GraphKey
from .model_runner import ModelRunner, padding

# What a rank wants to run. The highest goes first, and the other ranks run it on padding.
NOTHING = 0
SERVED = 1
PREDICTION = 2

EAGER = -1


class Offer(NamedTuple):
    model: int = NOTHING
    tokens: int = 0
    graph: int = EAGER  # the one that suits the rank's own batch, by its place among the captures


class LockstepRunner(ModelRunner):
    def __init__(
        self, model: Model, args: ResolvedArgs, slots: int, page_table: Tensor | None = None
    ) -> None:
        super().__init__(model, args, slots, page_table)
        self._dispatcher = cast(Dispatcher, model.parallel.dispatcher)
        self._role = PREDICTION if model.decoder.mixer else SERVED
        self._has_met = False  # in this step

    def _draft_runner(self, model: Model, args: ResolvedArgs, slots: int) -> ModelRunner:
        return make_runner(model, args, slots, self.pool.table)

    @cached_property
    def _keys(self) -> list[GraphKey]:
        return list(self.graphs.paddings) if self.graphs else []

    def run_model(self, batch: ForwardBatch, previous: Tensor | None) -> Tensor:
        self._dispatcher.is_graphed = batch.graph_key is not None
        return super().run_model(batch, previous)

    def warm_up(self, size: int) -> None:
        """A graph's experts have shapes of their own, and NCCL connects ranks on first use."""
        model = self.model
        batch = self.upload(padding(np.zeros(size, int)))
        shape = size, model.decoder.output_width
        previous = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.run_model(replace(batch, graph_key=GraphKey(size, PIECEWISE)), previous)

    def _offers(self, own: Offer) -> list[Offer]:
        """Those for the pass that runs next."""
        offers = [Offer(*values) for values in self.model.parallel.exchange_integers(list(own))]
        first = max(offer.model for offer in offers)
        return [offer for offer in offers if offer.model == first]

    def _agree(self, offers: list[Offer]) -> GraphKey | None:
        """Batches that differ in size or in attention share the largest one's pieces."""
        self._dispatcher.most_tokens = max(offer.tokens for offer in offers)
        if any(offer.graph == EAGER for offer in offers):
            return None
        keys = {self._keys[offer.graph] for offer in offers}
        if len(keys) == 1:
            return keys.pop()
        return GraphKey(max(key.tokens for key in keys), PIECEWISE)

    def _join(self, offers: list[Offer]) -> None:
        """Serve the others' tokens in a pass for which this rank has none."""
        runner = self if offers[0].model == self._role else cast(LockstepRunner, self.draft)
        key = runner._agree(offers)
        if key and runner.graphs:
            inputs = runner.graphs.paddings[key]
            runner.forward(runner.upload(inputs, key.tokens, key.attention == PIECEWISE))
        else:
            runner.forward(runner.upload(padding(np.zeros(1, int))))

    def _for_a_graph(self, inputs: ModelInputs) -> ForwardBatch | None:
        batch = super()._for_a_graph(inputs)
        if self.model.parallel.requests.size == 1:  # every rank has this very batch
            return batch
        own_key = batch.graph_key if batch else None
        graph = self._keys.index(own_key) if own_key else EAGER
        own = Offer(self._role, len(inputs.token_ids), graph)
        while (offers := self._offers(own))[0].model != self._role:
            self._join(offers)
        self._has_met = True
        key = self._agree(offers)
        if key is None:
            return None
        if key == own_key:
            return batch
        if self.backend.method(inputs.spans) is AttnForwardMethod.MHA:  # no graph has that form
            inputs = replace(inputs, spans=inputs.spans.each())
        return self.upload(inputs, key.tokens, piecewise=True)

    def keep_step(self) -> None:
        # Without a prediction layer a step has one pass, so nobody needs to announce its end.
        has_more_passes = self.model.draft is not None and self.model.draft.dispatches
        while has_more_passes or not self._has_met:
            offers = self._offers(Offer())
            self._has_met = True
            if offers[0].model == NOTHING:
                break
            self._join(offers)
        self._has_met = False


def make_runner(
    model: Model, args: ResolvedArgs, slots: int, page_table: Tensor | None = None
) -> ModelRunner:
    kind = LockstepRunner if model.dispatches else ModelRunner
    return kind(model, args, slots, page_table)
