"""The typed form of a request, which every route builds from its own body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..scheduler.request import Request
from .protocol import Json, Sampling


class Grammar(NamedTuple):
    source: str  # in llguidance's form, unless `is_ebnf`
    field: str  # the user's name for what gave it
    start_ids: Sequence[int] = ()  # the grammar holds once these have been drawn
    is_ebnf: bool = False  # the user's own GBNF or Lark, which is converted on trial


class Reports(NamedTuple):
    """What an answer reports beside its tokens and text."""

    logprobs: bool = False
    logprob_start: int = -1
    top_logprobs: int = 0
    top_field: str = "top_logprobs_num"  # the route's name for `top_logprobs`
    chosen_ids: Sequence[int] = ()
    logprob_temperature: float | None = None
    token_texts: bool = False
    routed_experts: bool = False
    routed_experts_start: int = 0


class Recordable(Protocol):
    @property
    def chat_fields(self) -> Json: ...


@dataclass(frozen=True, kw_only=True)
class Generation:
    """One prompt, and how to answer it. `RequestBuilder` checks it against the model."""

    prompt: str | list[int]
    prompt_field: str  # the route's name for the prompt
    sampling: Sampling
    rid: str
    stream: bool = False
    cache_salt: str = ""
    reports: Reports = Reports()
    grammar: Grammar | None = None
    may_end_early: bool = False  # at the context's end, if the limit on new tokens lies beyond it
    # A chat brings these.
    conversation: Recordable | None = None  # whose template has written the special tokens
    quoted: Sequence[int] = ()  # where the prompt spells a control token as mere text
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for unset sampling parameters
    end_ids: Sequence[int] = ()  # tokens that end an answer, beside the model's own


class Sample(NamedTuple):
    """One of a generation's answers: the engine's request, and what stays in the front end."""

    request: Request
    generation: Generation
    rid: str
    repeat_key: str = ""  # set if the request takes the next sample that is counted under it
    is_recorded: bool = True  # a health probe or a replay is kept out of transcripts
