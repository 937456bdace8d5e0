"""Decides what each step computes. First come, first served; the newest request gives way.

It has no deterministic special case: the kernels give the same bits for every batch it can make.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from deepseek_det_kernels.attention.plan import Spans, unroll

from ..cache.radix_cache import RadixCache
from ..sampling.grammars import Constraint
from .batch import Batch, CachedPrefix, Chunk, Decodes, make_batch
from .request import FinishReason, OutputDelta, Request
from .request_table import RequestTable, Sequence

UNCHUNKED_BATCH = 16384  # with chunking off, prompts join a step until it has this many tokens
LONGEST_UNCUT = 32768  # a longer prompt is cut even then, to bound the working memory
HEADROOM = 16  # slots per running request that a newcomer must leave, or it is preempted at once


class Drafting(NamedTuple):
    """No step may be in flight, unless the length is 0."""

    length: int
    propose: Callable[[np.ndarray, np.ndarray], np.ndarray]  # as `Drafter.propose`


class Scheduler:
    def __init__(self, cache: RadixCache, table: RequestTable, chunk_size: int) -> None:
        self.cache = cache
        self.table = table
        self.chunk_size = chunk_size
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.admitting = True

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        self.waiting[request.id] = Sequence(request, self.cache.root, constraint)

    def find(self, request_id: int) -> Sequence | None:
        return self.running.get(request_id) or self.waiting.get(request_id)

    def schedule(self, drafting: Drafting | None = None) -> Batch | None:
        """The next step: a token for each decoding request, then prompts up to the chunk size."""
        table = self.table
        waiting = len(self.waiting)
        decoding, prefills = self._continuing_rows()
        memory_is_short = len(self.waiting) > waiting
        decodes = Decodes(decoding)
        if drafting and drafting.length and len(decoding):
            decodes = self._with_drafts(decoding, drafting)

        chunks: list[Chunk] = []
        prefixes: list[CachedPrefix] = []
        budget = self.chunk_size if self.chunk_size > 0 else UNCHUNKED_BATCH
        unserved = iter(prefills.tolist())
        while budget > 0:
            row = next(unserved, None)
            if row is None:
                if memory_is_short or (prefix := self._admit()) is None:
                    break
                prefixes.append(prefix)
                row = prefix.table_row
            chunk = self._next_chunk(row, budget if self.chunk_size > 0 else LONGEST_UNCUT)
            chunks.append(chunk)
            budget -= chunk.known + chunk.drafts
        return make_batch(table, decodes, chunks, prefixes) if len(decoding) or chunks else None

    def window_pages(self, spans: Spans) -> np.ndarray | None:
        """As `ModelInputs` has them, for tokens of the step being scheduled."""
        return None

    def _continuing_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Give each drawn token a slot. Returns the rows that decode, and those with more to do."""
        table = self.table
        while True:
            rows = table.running_rows()
            grows = table.allocated[rows] < table.length[rows]
            growing = rows[grows]
            if self._slots_to_grow(growing) <= self.cache.available:
                break
            self._preempt()
        self._give_slots(growing, table.allocated[growing])
        table.allocated[growing] += 1
        decodes = grows & ~table.drafting[rows]
        return rows[decodes], rows[~decodes & (table.computed[rows] < table.length[rows])]

    def _slots_to_grow(self, rows: np.ndarray) -> int:
        return len(rows)

    def _give_slots(self, rows: np.ndarray, positions: np.ndarray) -> None:
        """To the next positions of their rows."""
        self.table.slots[rows, positions] = self.cache.allocate(len(rows))

    def _room_for_drafts(self, rows: np.ndarray, is_last_use: bool = False) -> np.ndarray:
        """For each row. `is_last_use` says that a wrong draft ends the request."""
        return np.full(len(rows), self.cache.available // len(rows))

    def _with_drafts(self, rows: np.ndarray, drafting: Drafting) -> Decodes:
        table = self.table
        most = np.minimum(drafting.length, self._room_for_drafts(rows))
        counts = np.minimum(most, table.final_length[rows] - table.length[rows])
        with_room = np.flatnonzero(counts)
        if len(with_room):
            own = rows[with_room]
            room = counts[with_room]
            owners, places = unroll(room)
            self._give_slots(own[owners], table.length[own][owners] + places)
            table.allocated[own] += room
            counts[with_room] = drafting.propose(own, room)
            self._keep_slots(rows, table.length[rows] + counts)
        return Decodes(rows, counts, drafting.length)

    def _keep_slots(self, rows: np.ndarray, kept: np.ndarray) -> None:
        """Free each row's slots from that position on."""
        table = self.table
        owners, places = unroll(table.allocated[rows] - kept)
        self.cache.free(table.slots[rows[owners], kept[owners] + places])
        table.allocated[rows] = kept

    def _next_chunk(self, row: int, most: int) -> Chunk:
        table = self.table
        sequence = table.sequences[row]
        start = int(table.computed[row])
        length = int(table.length[row])
        known = min(length - start, most)
        # Each layer writes its keys before it attends, so this step's later requests share these.
        self._share(sequence, start + known)
        if not table.drafting[row]:
            return Chunk(row, known)
        (room,) = self._room_for_drafts(np.array([row]), sequence.request.ends_with_drafts)
        room = min(most - known, table.final_length[row] - length, room)
        first = length - len(sequence.request.prompt)
        drafts = sequence.request.drafts[first : first + room]
        self._give_slots(np.full(len(drafts), row), length + np.arange(len(drafts)))
        table.add_drafts(row, drafts)
        return Chunk(row, known, len(drafts))

    def accept(self, rows: np.ndarray, accepted: np.ndarray) -> None:
        """Keep each chunk's first drafts, and free the others' slots. The next token is known."""
        table = self.table
        kept = table.computed[rows] + accepted
        self._keep_slots(rows, kept)
        table.computed[rows] = kept
        table.next_logits[rows] = kept
        table.length[rows] = kept + 1

    def _share(self, sequence: Sequence, stop: int) -> None:
        cells = sequence.row, slice(sequence.shared, stop)
        node = self.cache.extend(sequence.node, self.table.tokens[cells], self.table.slots[cells])
        if node:
            sequence.node = node
            sequence.shared = stop

    def _admit(self) -> CachedPrefix | None:
        sequence = next(iter(self.waiting.values()), None)
        if sequence is None or not self.table.free_rows:
            return None
        if not self.admitting:
            return None
        match = self.cache.acquire(sequence.tokens[: sequence.next_logits])
        needed = len(sequence.tokens) - len(match.slots)
        headroom = min(HEADROOM * len(self.running), self.cache.capacity // 16)
        if needed + headroom > self.cache.available:
            self.cache.release(match.node)
            return None
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        sequence.node = match.node
        sequence.shared = len(match.slots)
        if not sequence.retractions:
            sequence.cached_tokens = len(match.slots)
        row = self.table.join(sequence, match.slots, self.cache.allocate(needed))
        return CachedPrefix(row, match.slots)

    def _preempt(self) -> None:
        victim = next(reversed(self.running.values()))
        self._stop_running(victim)
        victim.retractions += 1
        self.waiting[victim.request.id] = victim
        self.waiting.move_to_end(victim.request.id, last=False)

    def retract_all(self) -> list[OutputDelta]:
        """Make every running request wait, and report the tokens that are still unreported."""
        while self.running:
            self._preempt()
        waiting = self.waiting.values()
        return [self.report(item) for item in waiting if len(item.tokens) > item.tokens_reported]

    def restart_prefills(self) -> None:
        """So that no prompt is scored partly by old weights, and partly by new ones."""
        for sequence in list(self.waiting.values()):
            if sequence.retractions and len(sequence.tokens) == len(sequence.request.prompt):
                self.add(sequence.request, sequence.constraint)

    def _stop_running(self, sequence: Sequence) -> None:
        """Leave what it computed in the tree, and free the rest.

        A step in flight may still write to its slots; whoever gets them next comes after that step.
        """
        table = self.table
        row = sequence.row
        slots = table.slots[row, : table.allocated[row]]
        valid = max(int(min(table.computed[row], table.known[row])), sequence.shared)
        held = sequence.node
        match = self.cache.acquire(table.tokens[row, :valid])
        self.cache.free(slots[sequence.shared : len(match.slots)])  # another had computed these too
        sequence.node = match.node
        sequence.shared = len(match.slots)
        self._share(sequence, valid)
        self.cache.free(slots[sequence.shared :])
        self.cache.release(held)
        self.cache.release(sequence.node)
        sequence.node = self.cache.root
        table.leave(sequence)
        del self.running[sequence.request.id]

    def report(self, sequence: Sequence) -> OutputDelta:
        tokens = self.table.known_tokens(sequence)
        delta = sequence.delta
        delta.token_ids = tokens[sequence.tokens_reported :].tolist()
        delta.cached_tokens = sequence.cached_tokens
        delta.retractions = sequence.retractions
        delta.proposed_drafts, delta.accepted_drafts = self.table.drafts_so_far(sequence)
        sequence.tokens_reported = len(tokens)
        sequence.delta = OutputDelta(delta.id)
        return delta

    def finish(self, sequence: Sequence, reason: FinishReason, error: str = "") -> OutputDelta:
        if self.waiting.pop(sequence.request.id, None) is None:
            self._stop_running(sequence)
        sequence.delta.finish = reason
        sequence.delta.error = error
        return self.report(sequence)
