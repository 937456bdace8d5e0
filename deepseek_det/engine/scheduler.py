"""Decides what each step computes. First come, first served; the newest request gives way when slots run out.

It has no deterministic special case: the kernels give the same bits for every batch that it can make.
"""

from collections import OrderedDict

from .radix_cache import RadixCache, ints
from .request import Batch, Chunk, Request

UNCHUNKED_BATCH = 16384  # with chunking off, prompts join a step until it has this many tokens
LONGEST_UNCUT = 32768  # a longer prompt is cut even then, or its activations would outgrow the working memory
HEADROOM = 16  # slots per running request that a newcomer must leave, so that it is not preempted at once


class Scheduler:
    def __init__(self, cache: RadixCache, max_running: int, chunk_size: int) -> None:
        self.cache, self.chunk_size = cache, chunk_size
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Request] = {}  # oldest first
        self.admitting = True  # when False, only preempted requests start again
        self._table_rows = list(range(max_running, 0, -1))  # row 0 is padding's

    def add(self, request: Request) -> None:
        self.waiting[request.job.id] = request

    def find(self, job_id: int) -> Request | None:
        return self.running.get(job_id) or self.waiting.get(job_id)

    def finish(self, request: Request) -> None:
        """A step in flight may still write to its slots; whoever gets them next is launched after that step."""
        request.finished = True
        if self.waiting.pop(request.job.id, None) is None:
            self._stop_running(request)

    def schedule(self) -> Batch:
        """The next step: a token for each decoding request, then prompt tokens up to the chunk size."""
        batch, waiting = Batch(), len(self.waiting)
        decoding: list[Request] = []
        prefilling: list[Request] = []
        for request in self.running.values():  # one pass: a large batch does not fit the processor's cache
            (decoding if len(request.slots) < request.length else prefilling).append(request)
        while len(decoding) > self.cache.available:
            (decoding if self._preempt() is decoding[-1] else prefilling).pop()
        for request, slot in zip(decoding, self.cache.allocate(len(decoding)), strict=True):
            request.slots.append(slot)
            self._advance(batch, request, 1)
        batch.decodes = len(decoding)

        budget = self.chunk_size if self.chunk_size > 0 else UNCHUNKED_BATCH
        for request in prefilling:
            if budget > 0 and request.computed < len(request.slots):
                budget -= self._prefill(batch, request, budget)
        # A request that was just preempted may have a token in flight, and memory is short anyway.
        preempted = len(self.waiting) > waiting
        while budget > 0 and not preempted and (newcomer := self._admit(batch)):
            budget -= self._prefill(batch, newcomer, budget)
        return batch

    def _advance(self, batch: Batch, request: Request, count: int) -> None:
        start, stop = request.computed, request.computed + count
        logits = range(request.next_logits, min(stop, request.logits_stop))
        batch.chunks.append(Chunk(request, start, stop, logits))
        request.computed, request.next_logits = stop, max(request.next_logits, logits.stop)
        if stop == request.length < request.final_length:
            request.length += 1

    def _prefill(self, batch: Batch, request: Request, budget: int) -> int:
        left = len(request.slots) - request.computed
        count = min(left, budget if self.chunk_size > 0 else LONGEST_UNCUT)
        self._advance(batch, request, count)
        # Each layer writes its keys before it attends, so even this step's later requests can share these.
        self._share(request, request.computed)
        return count

    def _share(self, request: Request, stop: int) -> None:
        tokens, slots = request.tokens[request.shared : stop], request.slots[request.shared : stop]
        if node := self.cache.extend(request.node or self.cache.root, tokens, slots):
            request.node, request.shared = node, stop

    def _admit(self, batch: Batch) -> Request | None:
        request = next(iter(self.waiting.values()), None)
        if request is None or not self._table_rows or not (self.admitting or request.retractions):
            return None
        node, cached = self.cache.acquire(request.tokens[: request.next_logits])
        needed = request.length - len(cached)
        if needed + min(HEADROOM * len(self.running), self.cache.capacity // 16) > self.cache.available:
            self.cache.release(node)
            return None
        self.running[request.job.id] = self.waiting.pop(request.job.id)
        request.node, request.shared, request.computed = node, len(cached), len(cached)
        request.table_row, request.slots = self._table_rows.pop(), cached + self.cache.allocate(needed)
        if not request.retractions:
            request.cached_tokens = len(cached)
        batch.prefixes.append((request.table_row, cached))
        return request

    def _preempt(self) -> Request:
        victim = next(reversed(self.running.values()))
        self._stop_running(victim)
        victim.retractions += 1
        self.add(victim)
        self.waiting.move_to_end(victim.job.id, last=False)
        return victim

    def _stop_running(self, request: Request) -> None:
        """Leave what it computed in the tree, and free the rest."""
        known = min(request.computed, len(request.tokens))
        held, (request.node, cached) = request.node, self.cache.acquire(request.tokens[:known])
        self.cache.free(request.slots[request.shared : len(cached)])  # another request had computed these too
        request.shared = len(cached)
        self._share(request, known)
        self.cache.free(request.slots[request.shared :])
        for node in (held, request.node):
            self.cache.release(node or self.cache.root)
        self._table_rows.append(request.table_row)
        request.node, request.slots = None, ints()
        del self.running[request.job.id]
