"""What the front end and the core say to each other, and its form between processes."""

import base64
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..config.server_args import ResolvedArgs
from ..sampling.params import SamplingParams, TokenLogprobs
from ..scheduler.request import OutputDelta, Request


@dataclass
class Abort:
    """Ends these requests, and withdraws these calls if they still wait."""

    ids: list[int]


@dataclass
class Call:
    """Ask the core to run one of its controls; a `Reply` with the same id follows."""

    id: int
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class DraftLength:
    """From rank 0, whose clock decides it."""

    length: int


@dataclass
class Assignment:
    """From rank 0: the attention group of each request among the commands that follow."""

    dp_ranks: list[int]


@dataclass
class Shutdown:
    pass


@dataclass
class Reply:
    id: int
    result: Any = None
    refusal: str | None = None


@dataclass
class KeptLogprobs:
    """With --transcript-dir, those of all a request's output tokens, just before its last delta."""

    id: int
    packed: str  # base64 of little-endian float32


@dataclass(kw_only=True)
class Ready:
    args: ResolvedArgs
    fingerprint: str
    fingerprint_parts: dict[str, Any]
    architecture: str
    model_type: str
    vocab_size: int
    eos_token_ids: list[int]
    max_total_tokens: int
    routed_experts_per_token: int
    has_experts: list[bool] = field(default_factory=list)  # by layer


@dataclass
class Failed:
    """The core's last message."""

    reason: str


Command = Request | Abort | Call | DraftLength | Assignment | Shutdown
Event = OutputDelta | KeptLogprobs | Reply | Ready | Failed
_KINDS = {kind.__name__: kind for kind in (*Command.__args__, *Event.__args__)}


_LOGPROB_LISTS = ("input_logprobs", "output_logprobs")


def _packed(entries: list[TokenLogprobs]) -> list[Any]:
    """By column, with the floats as bytes. Their digits would take longer than all the rest."""
    logprobs, token_ids, top, chosen = zip(*entries, strict=True)
    tables = [top, chosen] if top[0] or chosen[0] else None
    return [base64.b64encode(array("d", logprobs)).decode(), token_ids, tables]


def _unpacked(logprobs: str, token_ids: list[int], tables: list[Any] | None) -> list[TokenLogprobs]:
    top, chosen = tables or [[[]] * len(token_ids)] * 2
    floats = array("d", base64.b64decode(logprobs))
    return list(map(TokenLogprobs._make, zip(floats, token_ids, top, chosen, strict=True)))


def _fields(message: Command | Event) -> dict[str, Any]:
    if isinstance(message, OutputDelta):  # one for each token of a stream, so only what is set
        own = {name: value for name, value in vars(message).items() if value or name == "id"}
        return own | {name: _packed(own[name]) for name in _LOGPROB_LISTS if name in own}
    if isinstance(message, Request):
        return vars(message) | {"params": vars(message.params)}
    if isinstance(message, Ready):
        return vars(message) | {"args": dict(message.args)}
    return vars(message)


def _message(kind: type, fields: dict[str, Any]) -> Any:
    if kind is Request:
        fields["params"] = SamplingParams(**fields["params"])
    elif kind is Ready:
        fields["args"] = ResolvedArgs(**fields["args"])
    elif kind is OutputDelta:
        fields |= {name: _unpacked(*fields[name]) for name in _LOGPROB_LISTS if name in fields}
    return kind(**fields)


def encode(messages: Sequence[Command | Event]) -> bytes:
    """One line. Python's JSON keeps every bit of a float."""
    items = [(type(message).__name__, _fields(message)) for message in messages]
    return json.dumps(items, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> list[Any]:
    # With a function of Python's in it, a long parse lets other threads run.
    items = json.loads(line or b"[]", parse_float=lambda digits: float(digits))
    return [_message(_KINDS[kind], fields) for kind, fields in items]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)


def _without_tensors(call: Call) -> Call:
    plain = {name: value if _is_plain(value) else None for name, value in call.arguments.items()}
    return replace(call, arguments=plain)


def encode_for_ranks(commands: list[Command]) -> bytes:
    """A call's tensors stay on rank 0 until they have been checked."""
    plain = [_without_tensors(item) if isinstance(item, Call) else item for item in commands]
    return encode(plain) if plain else b""
