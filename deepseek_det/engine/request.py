"""A job's state inside the engine, and the batches made of such jobs."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from .messages import Job, Update
from .radix_cache import Ints, Node, ints

IN_FLIGHT = -1  # stands for a token that the device has drawn and the host has not yet read

_shared_set = lru_cache(frozenset[int])  # most requests have the same stop ids


class Request:
    """The logits at position p score or draw the token at p + 1.

    What a decode step reads is kept here, not behind `job` or `update`, so that a large batch fits the CPU's cache.
    """

    __slots__ = (
        "job", "tokens", "length", "prompt_length", "final_length", "next_logits", "logits_stop", "stop_ids", "replays",
        "incremental", "reported", "experts_reported", "update", "cached_tokens", "retractions", "finished",
        "table_row", "slots", "computed", "shared", "node",
    )  # fmt: skip

    def __init__(self, job: Job) -> None:
        prompt = self.prompt_length = len(job.prompt)
        self.job, self.replays, self.incremental = job, job.replay is not None, job.incremental
        self.tokens = ints(job.prompt + (job.replay or [])[:-1])  # as far as the host knows them
        self.length = len(self.tokens)  # counting one in flight
        self.final_length = prompt + max(job.max_new_tokens - 1, 0)  # the last token drawn is never fed back
        self.next_logits = prompt - 1 if job.logprob_start < 0 else min(job.logprob_start, prompt - 1)
        self.logits_stop = prompt - 1 + job.max_new_tokens
        self.stop_ids = _shared_set(() if self.replays else tuple(job.stop_token_ids))
        self.reported = len(self.tokens)  # the tokens after these belong to the next update
        self.experts_reported = 0
        self.update = Update(job.id)  # gathered here until it is sent
        self.cached_tokens = self.retractions = 0
        self.finished = False
        # While it runs:
        self.table_row = 0
        self.slots = ints()
        self.computed = 0  # positions whose KV is written, or will be by a step already launched
        self.shared = 0  # the first slots belong to the radix tree, down to `node`
        self.node: Node | None = None


class Chunk(NamedTuple):
    request: Request
    start: int
    stop: int
    logits: range  # the positions whose logits are needed


@dataclass
class Batch:
    chunks: list[Chunk] = field(default_factory=list)
    prefixes: list[tuple[int, Ints]] = field(default_factory=list)  # (table row, cached slots) of each newcomer
    decodes: int = 0  # the first chunks
