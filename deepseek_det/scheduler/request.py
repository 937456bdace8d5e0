"""What the engine is asked, and what it says back. Plain data that survives JSON."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..sampling.params import SamplingParams, TokenLogprobs

FinishReason = Literal["stop", "length", "abort", "error"]


def packed_ids(token_ids: Sequence[int]) -> bytes:
    """The ids as int32, in this machine's byte order."""
    if isinstance(token_ids, memoryview):
        return token_ids.tobytes()
    return struct.pack(f"{len(token_ids)}i", *token_ids)


@dataclass(frozen=True)
class Request:
    """One sample of one prompt, already validated."""

    id: int
    prompt: Sequence[int]
    params: SamplingParams
    incremental: bool = False  # a delta for every token, not one at the end
    return_routed_experts: bool = False
    # A guess at the output. While it holds, a step computes many tokens; it changes no bit.
    drafts: list[int] | None = None
    ends_with_drafts: bool = False  # the first token that is no draft is the last
    cache_salt: str = ""  # only requests with equal salts share cached prefixes


@dataclass
class OutputDelta:
    """What is new in a request's output since its last delta."""

    id: int
    token_ids: list[int] = field(default_factory=list)
    output_logprobs: list[TokenLogprobs] = field(default_factory=list)
    input_logprobs: list[TokenLogprobs] = field(default_factory=list)
    routed_experts: list[int] = field(default_factory=list)  # flat [tokens, expert layers, top_k]
    cached_tokens: int = 0
    retractions: int = 0
    proposed_drafts: int = 0  # by the server's drafter, so far; likewise the next
    accepted_drafts: int = 0
    weight_version: str = ""
    finish: FinishReason | None = None
    error: str = ""
