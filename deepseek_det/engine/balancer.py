"""Chooses a request's DP rank: the one that has its prefix, or else the least loaded.

It goes by the prompts that it has sent to each, and not by their caches. A wrong guess costs time,
and never a bit.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from ..scheduler.request import Request

BLOCK = 16  # tokens. Prefixes are compared in whole blocks.
WORTHWHILE = 0.25  # of a prompt: the least that a rank must have, beyond the least loaded one
MOST_AHEAD = 8  # requests by which a prefix may put its rank ahead, besides a quarter of the load


def _prefix_hashes(prompt: Sequence[int], salt: str) -> list[int]:
    hashes = [hash(salt)]
    for stop in range(BLOCK, len(prompt) + 1, BLOCK):
        hashes.append(hash((hashes[-1], *prompt[stop - BLOCK : stop])))
    return hashes[1:]


class Balancer:
    def __init__(self, ranks: int, cached_tokens: int, running_requests: int) -> None:
        """`cached_tokens` and `running_requests` are what one rank has room for."""
        self._most_blocks = cached_tokens // BLOCK
        self._most_ahead = min(MOST_AHEAD, running_requests)
        # By rank, least recently used first.
        self._prefixes: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(ranks)]
        self._loads = [0] * ranks  # unfinished requests
        self._homes: dict[int, int] = {}
        self._last = -1

    def assign(self, request: Request) -> int:
        hashes = _prefix_hashes(request.prompt, request.cache_salt) if self._most_blocks else []
        rank = self._choose(hashes, len(request.prompt))
        prefixes = self._prefixes[rank]
        for prefix in reversed(hashes):  # so that a prompt's end is forgotten before its start
            prefixes[prefix] = None
            prefixes.move_to_end(prefix)
        while len(prefixes) > self._most_blocks:
            prefixes.popitem(last=False)
        self._loads[rank] += 1
        self._homes[request.id] = rank
        return rank

    def _choose(self, hashes: list[int], length: int) -> int:
        loads = self._loads
        # Equals take turns, or requests that come one by one would fill a single cache.
        ranks = [(self._last + 1 + step) % len(loads) for step in range(len(loads))]
        matched = [
            BLOCK * len(list(takewhile(prefixes.__contains__, hashes)))
            for prefixes in self._prefixes
        ]
        lightest = min(ranks, key=lambda rank: loads[rank])
        limit = loads[lightest] + loads[lightest] // 4 + self._most_ahead
        with_room = [rank for rank in ranks if loads[rank] < limit]
        warmest = min(with_room, key=lambda rank: (-matched[rank], loads[rank]))
        if matched[warmest] - matched[lightest] >= WORTHWHILE * length:
            return warmest
        self._last = lightest
        return lightest

    def finish(self, request_id: int) -> None:
        self._loads[self._homes.pop(request_id)] -= 1

    def forget_prefixes(self) -> None:
        for prefixes in self._prefixes:
            prefixes.clear()
