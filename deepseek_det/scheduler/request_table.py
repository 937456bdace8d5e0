"""The state of requests: an object for each, and arrays by table row while it runs.

A decode step reads and writes the arrays alone. The objects are touched when a request joins,
leaves or reports. The logits at position p score or draw the token at p + 1.
"""

import itertools

import numpy as np

from deepseek_det_kernels.context_hash import context_hash

from ..cache.radix_tree import Node
from ..sampling.grammars import Constraint
from ..sampling.sites import SETTINGS, settings_record
from .request import OutputDelta, Request


class Sequence:
    """A request in the engine."""

    def __init__(self, request: Request, root: Node, constraint: Constraint | None = None) -> None:
        self.request = request
        self.constraint = constraint
        self.row = 0  # in the request table; 0 while it does not run
        # While the request runs, the table holds these two instead.
        self.tokens = np.array(request.prompt, np.int32)
        self.next_logits = len(request.prompt) - 1
        if request.params.logprob_start >= 0:
            self.next_logits = min(request.params.logprob_start, self.next_logits)
        # Its first `shared` slots belong to the radix tree, down to `node`.
        self.node = root
        self.shared = 0
        self.cached_tokens = 0
        self.retractions = 0
        self.draft_counts = [0, 0]  # proposed and accepted; in the table while it runs
        self.delta = OutputDelta(request.id)  # gathered here until it is sent
        self.tokens_reported = len(request.prompt)
        self.experts_reported = 0


class RequestTable:
    """Row 0 is padding's. A row is also the request's row in the device's page table."""

    def __init__(self, rows: int, longest: int, vocab_size: int) -> None:
        def column(dtype: type | np.dtype = np.int64) -> np.ndarray:
            return np.zeros(rows + 1, dtype)

        self.sequences = column(object)
        # Rises with every join, so it orders the rows and tells a row's tenants apart. 0 if free.
        self.admission = column()
        self.params = column(object)
        self.settings = column(SETTINGS)
        self.incremental = column(bool)
        self.wants_experts = column(bool)
        self.drafting = column(bool)  # the request's own drafts have all held so far
        self.prompt_length = column()
        self.final_length = column()  # the most positions computed: the last draw is not fed back
        self.logits_stop = column()

        self.tokens = np.zeros((rows + 1, longest + 1), np.int32)
        self.slots = np.zeros((rows + 1, longest + 1), np.int32)
        # As of the last step that was scheduled:
        self.length = column()  # tokens, counting one in flight
        self.allocated = column()  # slots, counting those of drafts in flight
        self.computed = column()  # tokens whose KV is written, or will be by that step
        self.next_logits = column()
        # As of the last step that was committed:
        self.known = column()  # tokens
        self.context_hash = column()  # of the known tokens
        self.logits_done = column()
        self.draft_counts = np.zeros((rows + 1, 2), np.int64)

        self.stop_users = np.zeros(vocab_size, np.int32)  # by token: the requests that it stops
        self.free_rows = list(range(rows, 0, -1))
        self._admissions = itertools.count(1)

    def running_rows(self) -> np.ndarray:
        """The rows of the running requests, oldest first."""
        rows = np.flatnonzero(self.admission)
        return rows[np.argsort(self.admission[rows])]

    def join(self, sequence: Sequence, cached: np.ndarray, fresh: np.ndarray) -> int:
        """Give the sequence a row. The slots, `cached` and then `fresh`, cover its tokens."""
        request = sequence.request
        params = request.params
        prompt_length = len(request.prompt)
        length = len(sequence.tokens)
        row = self.free_rows.pop()
        sequence.row = row
        self.sequences[row] = sequence
        self.admission[row] = next(self._admissions)
        self.params[row] = params
        self.settings[row] = settings_record(params)
        self.incremental[row] = request.incremental
        self.wants_experts[row] = request.return_routed_experts
        self.drafting[row] = request.drafts is not None and (
            request.drafts[: length - prompt_length] == sequence.tokens[prompt_length:].tolist()
        )
        self.prompt_length[row] = prompt_length
        self.final_length[row] = prompt_length + max(params.max_new_tokens - 1, 0)
        self.logits_stop[row] = prompt_length - 1 + params.max_new_tokens
        self.tokens[row, :length] = sequence.tokens
        self.slots[row, : len(cached)] = cached
        self.slots[row, len(cached) : length] = fresh
        self.length[row] = length
        self.allocated[row] = length
        self.known[row] = length
        self.context_hash[row] = context_hash(sequence.tokens)
        self.computed[row] = len(cached)
        self.next_logits[row] = sequence.next_logits
        self.logits_done[row] = sequence.next_logits
        self.draft_counts[row] = sequence.draft_counts
        self.stop_users[params.stop_token_ids] += 1
        return row

    def leave(self, sequence: Sequence) -> None:
        """The sequence keeps its committed tokens. Its results in a step in flight are dropped."""
        row = sequence.row
        sequence.tokens = self.tokens[row, : self.known[row]].copy()
        sequence.next_logits = int(self.logits_done[row])
        sequence.draft_counts = self.draft_counts[row].tolist()
        sequence.row = 0
        self.sequences[row] = None
        self.params[row] = None
        self.admission[row] = 0
        self.stop_users[sequence.request.params.stop_token_ids] -= 1
        self.free_rows.append(row)

    def known_tokens(self, sequence: Sequence) -> np.ndarray:
        row = sequence.row
        return self.tokens[row, : self.known[row]] if row else sequence.tokens

    def drafts_so_far(self, sequence: Sequence) -> list[int]:
        return self.draft_counts[sequence.row].tolist() if sequence.row else sequence.draft_counts
