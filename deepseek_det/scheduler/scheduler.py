"""Decides what each step computes. First come, first served; the newest request gives way.

It has no deterministic special case: the kernels give the same bits for every batch it can make.
"""

from collections import OrderedDict

import numpy as np

from ..cache.radix_cache import RadixCache
from ..sampling.grammars import Constraint
from .batch import Batch, CachedPrefix, Chunk, make_batch
from .request import FinishReason, OutputDelta, Request
from .request_table import RequestTable, Sequence

UNCHUNKED_BATCH = 16384  # with chunking off, prompts join a step until it has this many tokens
LONGEST_UNCUT = 32768  # a longer prompt is cut even then, to bound the working memory
HEADROOM = 16  # slots per running request that a newcomer must leave, or it is preempted at once


class Scheduler:
    def __init__(self, cache: RadixCache, table: RequestTable, chunk_size: int) -> None:
        self.cache = cache
        self.table = table
        self.chunk_size = chunk_size
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.admitting = True  # when False, only preempted requests start again

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        self.waiting[request.id] = Sequence(request, self.cache.root, constraint)

    def find(self, request_id: int) -> Sequence | None:
        return self.running.get(request_id) or self.waiting.get(request_id)

    def schedule(self) -> Batch | None:
        """The next step: a token for each decoding request, then prompts up to the chunk size."""
        table = self.table
        waiting = len(self.waiting)
        decodes, prefills = self._continuing_rows()
        memory_is_short = len(self.waiting) > waiting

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
        return make_batch(table, decodes, chunks, prefixes) if len(decodes) or chunks else None

    def _continuing_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Give each drawn token a slot. Returns the rows that decode, and those with more to do."""
        table = self.table
        while True:
            rows = table.running_rows()
            grows = table.allocated[rows] < table.length[rows]
            if np.count_nonzero(grows) <= self.cache.available:
                break
            self._preempt()
        growing = rows[grows]
        table.slots[growing, table.allocated[growing]] = self.cache.allocate(len(growing))
        table.allocated[growing] += 1
        decodes = grows & ~table.drafting[rows]
        return rows[decodes], rows[~decodes & (table.computed[rows] < table.length[rows])]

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
        room = min(most - known, table.final_length[row] - length, self.cache.available)
        first = length - len(sequence.request.prompt)
        drafts = sequence.request.drafts[first : first + room]
        table.add_drafts(row, drafts, self.cache.allocate(len(drafts)))
        return Chunk(row, known, len(drafts))

    def accept(self, row: int, accepted: int) -> None:
        """Keep a chunk's first drafts, and free the others' slots. The next token is known."""
        table = self.table
        kept = table.computed[row] + accepted
        self.cache.free(table.slots[row, kept : table.allocated[row]])
        table.allocated[row] = kept
        table.computed[row] = kept
        table.next_logits[row] = kept
        table.length[row] = kept + 1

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
        if not (self.admitting or sequence.retractions):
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

    def _stop_running(self, sequence: Sequence) -> None:
        """Leave what it computed in the tree, and free the rest.

        A step in flight may still write to its slots; whoever gets them next comes after that step.
        """
        table = self.table
        row = sequence.row
        slots = table.slots[row, : table.allocated[row]]
        valid = int(min(table.computed[row], table.known[row]))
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
        sequence.tokens_reported = len(tokens)
        sequence.delta = OutputDelta(delta.id)
        return delta

    def finish(self, sequence: Sequence, reason: FinishReason, error: str = "") -> OutputDelta:
        if self.waiting.pop(sequence.request.id, None) is None:
            self._stop_running(sequence)
        sequence.delta.finish = reason
        sequence.delta.error = error
        return self.report(sequence)
