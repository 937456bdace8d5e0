"""What a source of drafts provides, and the passes that those with a model share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.formats import IN_FLIGHT

from ..runner.forward_batch import ForwardBatch
from ..runner.model_runner import ModelRunner, Pending
from ..sampling.sites import SampleSites
from ..scheduler.batch import Batch, Drafts, ModelInputs, StepResult, sample_sites
from ..scheduler.request_table import RequestTable


class Launched(NamedTuple):
    """A step that the device may still be running."""

    batch: Batch
    forward_batch: ForwardBatch
    result: Pending[StepResult]


class Drafter(ABC):
    """A drafter reads the request table, and never writes it.

    The served model's runner is passed to each call, as its memory may be released between them.
    """

    def __init__(self, table: RequestTable) -> None:
        self.table = table

    @abstractmethod
    def propose(self, runner: ModelRunner, rows: np.ndarray, room: np.ndarray) -> Drafts:
        """Guess at most `room` tokens after each row's. They may stay on the device.

        Every earlier step is committed, and the drafts' positions have slots.
        """

    def follow(self, runner: ModelRunner, step: Launched, will_propose: bool) -> None:  # noqa: B027
        """Hear of a step that has been launched and not yet committed."""


def one_token_each(rows: np.ndarray, positions: np.ndarray) -> Spans:
    return Spans(np.arange(len(rows)), np.ones(len(rows), int), positions, rows)


def next_pass(table: RequestTable, rows: np.ndarray, positions: np.ndarray) -> ModelInputs:
    """The inputs with which each row reads its last guess, which only the device has."""
    token_ids = np.full(len(rows), IN_FLIGHT)
    return ModelInputs(one_token_each(rows, positions), token_ids, table.slots[rows, positions])


def guessing_sites(table: RequestTable, rows: np.ndarray, positions: np.ndarray) -> SampleSites:
    """The sites that draw at `positions` with the served model's noise, so that the two agree."""
    sites = sample_sites(table, one_token_each(rows, positions - 1))
    for name in ("return_logprob", "is_penalized", "grammar"):
        sites.settings[name] = False
    return sites


def guess(
    draft: ModelRunner, table: RequestTable, rows: np.ndarray, positions: np.ndarray, hidden: Tensor
) -> None:
    """Draw the tokens at `positions`, and leave them among the device's recent draws."""
    draft.guess(guessing_sites(table, rows, positions), hidden)
