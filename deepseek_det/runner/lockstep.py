"""The runner of a model whose tokens travel to their experts.

Every rank must then take part in every forward pass, with requests or without. NCCL also asks that
all replay graphs of the same capture, or that none does. So before a pass the ranks make offers,
and each draws the same conclusion from them.
"""

from typing import NamedTuple, cast

from torch import Tensor

from deepseek_det_kernels.formats import History

from ..config.server_args import ResolvedArgs
from ..models.model import Model
from ..scheduler.batch import ModelInputs
from .forward_batch import PIECEWISE, ForwardBatch, GraphKey
from .model_runner import ModelRunner
from .narrowing import padding

# What a rank wants to run. The highest goes first, and the other ranks run it on padding.
NOTHING = 0
SERVED = 1
DRAFTER = 2

EAGER = -1


class Offer(NamedTuple):
    model: int = NOTHING
    tokens: int = 0
    graph: int = EAGER  # the one that suits the rank's own batch, by its place among the captures


class LockstepRunner(ModelRunner):
    def __init__(
        self, model: Model, args: ResolvedArgs, slots: int, served: History | None = None
    ) -> None:
        super().__init__(model, args, slots, served)
        self._dispatcher = model.parallel.dispatcher
        self._role = DRAFTER if model.decoder.is_drafter else SERVED
        self._keys = self.graphs.keys(self.backend) if self.graphs else []
        self._has_agreed = False  # on any pass of this step

    def _draft_runner(self, model: Model, args: ResolvedArgs, slots: int) -> ModelRunner:
        return make_runner(model, args, slots, self.history)

    def run_model(self, batch: ForwardBatch, previous: Tensor | None) -> Tensor:
        self._dispatcher.is_graphed = batch.graph_key is not None
        return super().run_model(batch, previous)

    def agree(self, inputs: ModelInputs) -> GraphKey | None:
        """Agree on this pass's graph, after joining any other ranks' passes that come first."""
        key = super().agree(inputs)
        if self.model.parallel.requests.size == 1:  # every rank has this very batch
            return key
        own = Offer(self._role, len(inputs.token_ids), self._keys.index(key) if key else EAGER)
        while (offers := self._offers(own))[0].model != self._role:
            self._join(offers)
        self._has_agreed = True
        return self._common_graph(offers)

    def join_other_ranks(self) -> None:
        # Without a drafter a step has one pass, so no rank needs to announce the step's end.
        has_more_passes = self.model.draft is not None and self.model.draft.dispatches
        while has_more_passes or not self._has_agreed:
            offers = self._offers(Offer())
            self._has_agreed = True
            if offers[0].model == NOTHING:
                break
            self._join(offers)
        self._has_agreed = False

    def _offers(self, own: Offer) -> list[Offer]:
        """Exchange offers, and return those for the pass that runs next."""
        offers = [Offer(*values) for values in self.model.parallel.exchange_integers(list(own))]
        first = max(offer.model for offer in offers)
        return [offer for offer in offers if offer.model == first]

    def _common_graph(self, offers: list[Offer]) -> GraphKey | None:
        """Choose one graph for all. Unlike batches share the largest one's piecewise graph."""
        self._dispatcher.most_tokens = max(offer.tokens for offer in offers)
        if any(offer.graph == EAGER for offer in offers):
            return None
        keys = {self._keys[offer.graph] for offer in offers}
        if len(keys) == 1:
            return keys.pop()
        return GraphKey(max(key.tokens for key in keys), PIECEWISE)

    def _join(self, offers: list[Offer]) -> None:
        """Serve the other ranks' tokens, in a pass for which this rank has none."""
        runner = self if offers[0].model == self._role else cast(LockstepRunner, self.draft)
        key = runner._common_graph(offers)
        runner.forward(runner.prepare(padding(1), key))


def make_runner(
    model: Model, args: ResolvedArgs, slots: int, served: History | None = None
) -> ModelRunner:
    kind = LockstepRunner if model.dispatches else ModelRunner
    return kind(model, args, slots, served)
