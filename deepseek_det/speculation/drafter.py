"""What a source of drafts provides, and the passes that those with a model share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans

from ..runner.forward_batch import ForwardBatch
from ..runner.model_runner import ModelRunner, PendingResult
from ..scheduler.batch import Batch, ModelInputs, sample_sites
from ..scheduler.request_table import IN_FLIGHT, RequestTable


class Launched(NamedTuple):
    """A step that the device may still be running."""

    batch: Batch
    forward_batch: ForwardBatch
    result: PendingResult


class Drafter(ABC):
    """The runner is the served model's. It is passed in, as its memory may be lent meanwhile."""

    def __init__(self, table: RequestTable) -> None:
        self.table = table

    @abstractmethod
    def propose(self, runner: ModelRunner, rows: np.ndarray, room: np.ndarray) -> np.ndarray:
        """Write at most `room` drafts behind each row's tokens, and return how many.

        Every earlier step is committed, and the drafts' positions have slots.
        """

    def follow(self, runner: ModelRunner, step: Launched, will_propose: bool) -> None:  # noqa: B027
        """Hear of a step, before it is committed."""


class Guesses(NamedTuple):
    """At the tokens after some positions."""

    rows: np.ndarray
    positions: np.ndarray  # of the guessed tokens
    result: PendingResult

    def token_ids(self) -> np.ndarray:
        """Waits for the device. Logits that are not finite give token 0."""
        draws = self.result.wait().draws
        return np.concatenate([part.token_ids for part in draws]).clip(0)


def one_token_each(rows: np.ndarray, positions: np.ndarray) -> Spans:
    return Spans(np.arange(len(rows)), np.ones(len(rows), int), positions, rows)


def next_pass(table: RequestTable, rows: np.ndarray, positions: np.ndarray) -> ModelInputs:
    """Each row reads its last guess, which the device still has."""
    token_ids = np.full(len(rows), IN_FLIGHT)
    return ModelInputs(one_token_each(rows, positions), token_ids, table.slots[rows, positions])


def guess(
    draft: ModelRunner, table: RequestTable, rows: np.ndarray, positions: np.ndarray, hidden: Tensor
) -> Guesses:
    """Draw with the noise that the served model will have there, so that the two mostly agree."""
    sites = sample_sites(table, one_token_each(rows, positions - 1))
    for name in ("return_logprob", "is_penalized", "grammar"):
        sites.settings[name] = False
    return Guesses(rows, positions, draft.pending(draft.draw(sites, hidden)))


def write_guesses(table: RequestTable, chain: list[Guesses]) -> None:
    for guesses in chain:
        table.tokens[guesses.rows, guesses.positions] = guesses.token_ids()
