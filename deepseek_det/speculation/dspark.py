"""DSPARK: the checkpoint's own drafter, which guesses a block of tokens in one pass.

Each draft that a step verifies makes it read more experts. So the host waits for the drafter's
confidences, and keeps only the drafts that are likely enough to pay for that.
"""

from typing import NamedTuple, cast

import numpy as np

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.weight_formats import tensors_of

from ..config.model_config import DsparkConfig, ExpertsConfig
from ..layers.decoder import Decoder
from ..layers.mlp import ExpertMlp
from ..models.model import Model
from ..runner.model_runner import ModelRunner
from ..scheduler.batch import Drafts, ModelInputs
from ..scheduler.scheduler import Scheduler
from .drafter import Drafter, guessing_sites, one_token_each


def _routed_bytes(decoder: Decoder) -> int:
    stacks = [cast(ExpertMlp, layer.mlp).experts for layer in decoder.layers]
    weights = [weight for stack in stacks for weight in (stack.gate_up, stack.down)]
    return sum(tensor.nbytes for weight in weights for tensor in tensors_of(weight))


class StepCost(NamedTuple):
    """The bytes of weights that a step and its drafter read, if tokens pick experts at random."""

    fixed_bytes: int
    expert_bytes: int  # of all routed experts
    missed_share: float  # the chance that one more token leaves a given expert unread

    @staticmethod
    def of(model: Model) -> "StepCost":
        experts = cast(ExpertsConfig, model.config.experts)
        dspark = cast(DsparkConfig, model.config.dspark)
        drafter = cast(Model, model.draft).decoder
        held = sum(tensor.nbytes for tensor in model.weights.held_tensors())
        unread = 1 - dspark.experts_per_token / dspark.experts
        fixed = held - _routed_bytes(model.decoder) - model.decoder.embedding.nbytes
        fixed += drafter.head.nbytes - round(_routed_bytes(drafter) * unread**dspark.block_size)
        # Under DP attention, the other groups have about as many tokens.
        missed = (1 - experts.routing.top_k / experts.count) ** model.parallel.requests.size
        return StepCost(fixed, _routed_bytes(model.decoder), missed)

    def bytes_for(self, tokens: np.ndarray) -> np.ndarray:
        return self.fixed_bytes + self.expert_bytes * (1 - self.missed_share**tokens)


def draft_counts(confidences: np.ndarray, room: np.ndarray, cost: StepCost) -> np.ndarray:
    """How many of each row's drafts give the step the most expected tokens for each byte."""
    rows, block = confidences.shape
    chances = np.nan_to_num(confidences).cumprod(1) * (np.arange(block) < room[:, None])
    likeliest = np.argsort(-chances, axis=None, kind="stable")[: np.count_nonzero(chances)]
    expected = rows + np.insert(chances.ravel()[likeliest].cumsum(), 0, 0)
    kept = np.argmax(expected / cost.bytes_for(rows + np.arange(len(expected))))
    return np.bincount(likeliest[:kept] // block, minlength=rows)


class DsparkDrafter(Drafter):
    def __init__(self, scheduler: Scheduler, model: Model) -> None:
        super().__init__(scheduler.table)
        self._window_pages = scheduler.slots.window_pages
        self._config = cast(DsparkConfig, model.config.dspark)
        self._cost = StepCost.of(model)

    def _block_inputs(self, rows: np.ndarray, room: np.ndarray) -> ModelInputs:
        """Each row's last token, and then noise. Beyond its room, a row has padding's slot."""
        table = self.table
        size = self._config.block_size
        anchors = table.length[rows] - 1
        token_ids = np.full((len(rows), size), self._config.noise_token_id)
        token_ids[:, 0] = table.tokens[rows, anchors]
        depths = np.arange(size)
        slots = table.slots[rows[:, None], anchors[:, None] + depths] * (depths <= room[:, None])
        pages = cast(np.ndarray, self._window_pages(one_token_each(rows, anchors - 1)))
        spans = Spans(np.arange(len(rows)) * size, np.full(len(rows), size), anchors, rows)
        return ModelInputs(
            spans, token_ids.ravel(), slots.ravel(), window_pages=pages.repeat(size, 0)
        )

    def guess(
        self, draft: ModelRunner, rows: np.ndarray, room: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A block of token ids for each row, and their confidences."""
        inputs = self._block_inputs(rows, room)
        hidden = draft.run(inputs)
        each = inputs.spans.each()
        sites = guessing_sites(self.table, each.table_rows, each.positions + 1)
        token_ids, confidences = draft.draw_block(sites, inputs.slots, hidden).wait()
        return token_ids.astype(int), confidences

    def propose(self, runner: ModelRunner, rows: np.ndarray, room: np.ndarray) -> Drafts:
        size = self._config.block_size
        longest = min(runner.positions, self.table.tokens.shape[1] - 1)
        has_block = (room > 0) & (self.table.length[rows] - 1 + size <= longest)
        token_ids = np.zeros((len(rows), size), int)
        confidences = np.zeros((len(rows), size))
        if has_block.any():
            guessed = self.guess(runner.draft, rows[has_block], room[has_block])
            token_ids[has_block], confidences[has_block] = guessed
        counts = draft_counts(confidences, room, self._cost)
        return Drafts(counts, token_ids[np.arange(size) < counts[:, None]])
