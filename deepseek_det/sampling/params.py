"""A request's sampling settings, and the log-probs that it may ask for."""

from dataclasses import dataclass, field
from typing import NamedTuple

GREEDY_BELOW = 1e-6  # a lower temperature counts as 0


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Already validated."""

    max_new_tokens: int
    min_new_tokens: int = 0
    stop_token_ids: list[int] = field(default_factory=list)
    temperature: float = 0.0  # 0 is greedy
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    sample_index: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: list[tuple[int, float]] = field(default_factory=list)
    grammar: str = ""  # in llguidance's form
    grammar_start: list[int] = field(default_factory=list)  # it holds once these have been drawn
    return_logprob: bool = False
    logprob_start: int = -1  # the prompt tokens after this position are scored; -1 for none
    logprob_temperature: float | None = None
    top_logprobs: int = 0
    chosen_token_ids: list[int] = field(default_factory=list)

    @property
    def is_penalized(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def is_filtered(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


class TokenLogprobs(NamedTuple):
    """The log-probs at one position. `top` and `chosen` list (log-prob, token id) pairs."""

    logprob: float
    token_id: int
    top: list[tuple[float, int]]
    chosen: list[tuple[float, int]]
