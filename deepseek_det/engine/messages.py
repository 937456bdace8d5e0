"""What the front end and the engine core say to each other. All of it is plain data that survives JSON."""

import json
from dataclasses import dataclass, field
from typing import Any

Entry = tuple[float, int]  # a log-prob and its token
Score = tuple[float, int, list[Entry], list[Entry]]  # a position's log-prob and token, its top and its chosen tokens


@dataclass
class Job:
    """One sample of one prompt, already validated."""

    id: int
    prompt: list[int]
    max_new_tokens: int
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
    min_new_tokens: int = 0
    stop_token_ids: list[int] = field(default_factory=list)
    return_logprob: bool = False
    logprob_start: int = -1  # the prompt tokens after this position are scored; -1 for none
    logprob_temperature: float | None = None
    top_logprobs: int = 0
    chosen_token_ids: list[int] = field(default_factory=list)
    return_routed_experts: bool = False
    incremental: bool = False  # an update for every token, not one at the end
    # A claimed output of `max_new_tokens` tokens. Each draw is then made after the claimed tokens before it, not the
    # drawn ones, all in one prefill; nothing stops it early.
    replay: list[int] | None = None


@dataclass
class Abort:
    ids: list[int]


@dataclass
class Call:
    """Ask the core to run one of its controls; a `Reply` with the same id follows."""

    id: int
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class Shutdown:
    pass


@dataclass
class Update:
    """What is new about a job since its last update."""

    id: int
    token_ids: list[int] = field(default_factory=list)
    output_scores: list[Score] = field(default_factory=list)
    input_scores: list[Score] = field(default_factory=list)
    routed_experts: list[int] = field(default_factory=list)  # flat [tokens, expert layers, top_k]
    cached_tokens: int = 0
    retractions: int = 0
    weight_version: str = ""
    finish: str | None = None  # "stop", "length", "abort" or "error"
    error: str = ""


@dataclass
class Reply:
    id: int
    result: Any = None
    refusal: str | None = None


@dataclass
class Ready:
    args: dict[str, Any]  # resolved
    fingerprint: str
    fingerprint_parts: dict[str, Any]
    architecture: str
    model_type: str
    vocab_size: int
    eos_token_ids: list[int]
    max_total_tokens: int
    routed_experts_per_token: int


@dataclass
class Failed:
    """The core's last message."""

    reason: str


Command = Job | Abort | Call | Shutdown
Event = Update | Reply | Ready | Failed
_KINDS = {kind.__name__: kind for kind in (Job, Abort, Call, Shutdown, Update, Reply, Ready, Failed)}


def encode(messages: list[Any]) -> bytes:
    """One line. Python's JSON keeps every bit of a float."""
    return json.dumps([(type(item).__name__, vars(item)) for item in messages], separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> list[Any]:
    return [_KINDS[kind](**fields) for kind, fields in json.loads(line)]
