"""Decides what each step computes. First come, first served; the newest request gives way.

It has no deterministic special case: the kernels give the same bits for every batch it can make.
"""

from collections import OrderedDict

import numpy as np

from deepseek_det_kernels.attention.plan import unroll

from ..cache.cone import LAST_LAYER_ALONE, Cone
from ..cache.manager import CacheManager
from ..cache.windows import LONGEST_STEP
from ..sampling.grammars import Constraint
from .batch import Batch, CachedPrefix, Chunk, Drafts, Reservation, make_batch
from .request import FinishReason, OutputDelta, Request
from .request_table import RequestTable, Sequence
from .slots import RequestSlots

UNCHUNKED_BATCH = 16384  # with chunking off, prompts join a step until it has this many tokens
LONGEST_UNCUT = 32768  # a longer prompt is cut even then, to bound the working memory
HEADROOM = 16  # slots per running request that a newcomer must leave, or it is preempted at once


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        table: RequestTable,
        chunk_size: int,
        cone: Cone = LAST_LAYER_ALONE,
    ) -> None:
        self.cache = cache
        self.table = table
        self.slots = RequestSlots(table, cache, cone)
        self.chunk_size = chunk_size
        if cache.windows and not 0 < chunk_size < LONGEST_STEP:
            self.chunk_size = LONGEST_STEP
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.admitting = True

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        self.waiting[request.id] = Sequence(request, self.cache.tree.root, constraint)

    def find(self, request_id: int) -> Sequence | None:
        return self.running.get(request_id) or self.waiting.get(request_id)

    def reserve(self, draft_length: int = 0) -> Reservation:
        """Begin a step: give each drawn token a slot, and each decode room for its drafts.

        With a `draft_length`, no step may be in flight.
        """
        table = self.table
        if self.slots.windows:
            self.slots.windows.begin_step()
        running = len(self.running)
        while True:
            rows = table.running_rows()
            grows = table.allocated[rows] < table.length[rows]
            if self.slots.can_grow(rows[grows]):
                break
            self._preempt()
        self.slots.grow(rows[grows])
        is_decode = grows & ~table.drafting[rows]
        decodes = rows[is_decode]
        room = np.zeros_like(decodes)
        if draft_length and len(decodes):
            room = np.minimum(draft_length, self.slots.room_for_drafts(decodes))
            room = np.minimum(room, table.final_length[decodes] - table.length[decodes])
            self.slots.grow(decodes, room)
        prefills = rows[~is_decode & (table.computed[rows] < table.length[rows])]
        return Reservation(decodes, room, draft_length, prefills, len(rows) < running)

    def schedule(self, reserved: Reservation, drafts: Drafts | None = None) -> Batch | None:
        """The step: each decode's token and drafts, and then prompts up to the chunk size."""
        counts = self._place_drafts(reserved, drafts) if drafts else reserved.room
        chunks: list[Chunk] = []
        prefixes: list[CachedPrefix] = []
        budget = self.chunk_size if self.chunk_size > 0 else UNCHUNKED_BATCH
        unserved = iter(reserved.prefills.tolist())
        while budget > 0:
            row = next(unserved, None)
            if row is None:
                if reserved.has_preempted or (prefix := self._admit()) is None:
                    break
                prefixes.append(prefix)
                row = prefix.table_row
            chunk = self._next_chunk(row, budget if self.chunk_size > 0 else LONGEST_UNCUT)
            chunks.append(chunk)
            budget -= chunk.known + chunk.drafts
        if not (len(reserved.decodes) or chunks):
            return None
        return make_batch(self.table, reserved, counts, chunks, prefixes, self.slots.windows)

    def _place_drafts(self, reserved: Reservation, drafts: Drafts) -> np.ndarray:
        """Write the drafts after their rows' tokens, and free the room that they did not use."""
        rows = reserved.decodes
        lengths = self.table.length[rows]
        owners, steps = unroll(drafts.counts)
        self.table.tokens[rows[owners], lengths[owners] + steps] = drafts.token_ids
        if len(owners) < reserved.room.sum():
            self.slots.shrink(rows, lengths + drafts.counts)
        return drafts.counts

    def _next_chunk(self, row: int, most: int) -> Chunk:
        table = self.table
        sequence = table.sequences[row]
        start = int(table.computed[row])
        known = min(int(table.length[row]) - start, most)
        # Each layer writes its keys before it attends, so this step's later requests share these.
        self.slots.share(sequence, start + known)
        if self.slots.windows:
            self.slots.windows.note_chunk(row, start, start + known)
        drafts = self._place_own_drafts(sequence, most - known) if table.drafting[row] else 0
        return Chunk(row, known, drafts)

    def _place_own_drafts(self, sequence: Sequence, most: int) -> int:
        """Write the next of the drafts that came with a request, and return how many."""
        table = self.table
        request = sequence.request
        rows = np.array([sequence.row])
        length = int(table.length[sequence.row])
        (room,) = self.slots.room_for_drafts(rows, can_be_rejected=not request.ends_with_drafts)
        room = min(most, table.final_length[sequence.row] - length, room)
        first = length - len(request.prompt)
        drafts = (request.drafts or [])[first : first + room]
        self.slots.grow(rows, np.array([len(drafts)]))
        table.tokens[sequence.row, length : length + len(drafts)] = drafts
        return len(drafts)

    def accept(self, rows: np.ndarray, accepted: np.ndarray) -> None:
        """Keep each row's first `accepted` drafts and the draw after them, and free the others."""
        table = self.table
        kept = table.computed[rows] + accepted
        self.slots.shrink(rows, kept)
        table.computed[rows] = kept
        table.next_logits[rows] = kept
        table.length[rows] = kept + 1

    def _admit(self) -> CachedPrefix | None:
        sequence = next(iter(self.waiting.values()), None)
        if sequence is None or not (self.admitting and self.table.free_rows):
            return None
        headroom = min(HEADROOM * len(self.running), self.cache.capacity // 16)
        prefix = self.slots.admit(sequence, headroom)
        if prefix is not None:
            self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
            if not sequence.retractions:
                sequence.cached_tokens = int(self.table.computed[sequence.row])
        return prefix

    def _preempt(self) -> None:
        _, victim = self.running.popitem()
        self.slots.release(victim)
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
        """Start preempted prompts again, so that none is scored by two versions of the weights."""
        for sequence in list(self.waiting.values()):
            if sequence.retractions and len(sequence.tokens) == len(sequence.request.prompt):
                self.add(sequence.request, sequence.constraint)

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
            self.slots.release(self.running.pop(sequence.request.id))
        sequence.delta.finish = reason
        sequence.delta.error = error
        return self.report(sequence)
