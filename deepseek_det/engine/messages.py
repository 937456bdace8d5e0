"""What the front end and the core say to each other, and its form between processes."""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, msgpack

from ..config.server_args import ResolvedArgs
from ..sampling.params import TokenLogprobs
from ..scheduler.request import OutputDelta, Request, packed_ids
from ..tracing.records import Trace
from .calls import AnyControl, AnyQuery, UpdateFromTensors


@dataclass
class Abort:
    """Ends these requests, and withdraws these calls if they still wait."""

    ids: list[int]


@dataclass
class Call:
    """A query or a control. A `Reply` with the same id follows."""

    id: int
    asked: AnyQuery | AnyControl


@dataclass
class DraftLength:
    """The next steps' draft length, which rank 0 decides by its clock."""

    length: int


@dataclass
class Assignment:
    """Rank 0's choice of an attention group for each request among the commands that follow."""

    dp_ranks: list[int]


@dataclass
class Shutdown:
    pass


class WeightsOrigin(NamedTuple):
    """Where the served weights came from."""

    model_path: str
    load_format: str
    revision: str | None  # the commit, of a hub model
    updates: int = 0  # how many calls have written to them


@dataclass
class Reply:
    id: int
    refusal: str | None = None
    load: dict[str, Any] | None = None  # in reply to `GetLoad`
    # Where the weights come from, after a control's work, even if that was refused.
    weights: WeightsOrigin | None = None
    trace: Trace | None = None  # in reply to `TracePrompt`
    digests: dict[str, str] | None = None  # in reply to `HashWeights`


@dataclass
class KeptLogprobs:
    """With --transcript-dir, the log-probs of a whole answer come just before its last delta."""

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

LARGE_BYTES = 2**20
_LENGTH_BYTES = 8


def _encode_flags(args: ResolvedArgs) -> str:
    return json.dumps(dict(args))


def _decode_flags(kind: type, text: str) -> ResolvedArgs:
    return ResolvedArgs(**json.loads(text))


_KINDS = (*Command.__args__, *Event.__args__)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}
_ENCODER = msgpack.Encoder(enc_hook=_encode_flags)
_DECODERS = [msgpack.Decoder(kind, dec_hook=_decode_flags) for kind in _KINDS]
_MESSAGES = msgpack.Decoder(list[tuple[int, Raw]])
_REQUEST = msgpack.Decoder(tuple[Request, bytes])
_LOGPROBS = msgpack.Decoder(TokenLogprobs)


def _encode_one(message: Command | Event) -> bytes:
    """A prompt goes as its bytes. Making a list of it would stall every running request."""
    if isinstance(message, Request):
        return _ENCODER.encode((replace(message, prompt=()), packed_ids(message.prompt)))
    return _ENCODER.encode(message)


def encode(messages: Sequence[Command | Event]) -> bytes:
    """Encode as MessagePack, which keeps a float's bits. Other threads run between messages."""
    items = [(_NUMBERS[type(message)], Raw(_encode_one(message))) for message in messages]
    return msgpack.encode(items)


def _decode_large_delta(data: Raw) -> OutputDelta:
    """Decode a delta in pieces. One long call would hold the GIL, and so stall every stream."""
    fields = msgpack.decode(data, type=dict[str, Raw])
    lists: dict[str, Any] = {
        name: [_LOGPROBS.decode(item) for item in msgpack.decode(fields.pop(name), type=list[Raw])]
        for name in ("input_logprobs", "output_logprobs")
    }
    return OutputDelta(**{name: msgpack.decode(value) for name, value in fields.items()}, **lists)


def _decode_one(number: int, data: Raw) -> Command | Event:
    if _KINDS[number] is Request:
        request, prompt = _REQUEST.decode(data)
        return replace(request, prompt=memoryview(prompt).cast("i"))
    if len(data) > LARGE_BYTES and _KINDS[number] is OutputDelta:
        return _decode_large_delta(data)
    return _DECODERS[number].decode(data)


def decode(data: bytes) -> list[Any]:
    return [_decode_one(*item) for item in (_MESSAGES.decode(data) if data else ())]


def framed(messages: Sequence[Command | Event]) -> bytes:
    """Encode the messages for a socket, with their length in front."""
    data = encode(messages)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def read_frames(stream: io.BufferedIOBase) -> Iterator[list[Any]]:
    """Raises ValueError if the stream ends within a frame."""
    while length := int.from_bytes(stream.read(_LENGTH_BYTES)):
        yield decode(stream.read(length))


def _without_tensors(command: Command) -> Command:
    if isinstance(command, Call) and isinstance(command.asked, UpdateFromTensors):
        return replace(command, asked=msgspec.structs.replace(command.asked, named_tensors=None))
    return command


def encode_for_ranks(commands: list[Command]) -> bytes:
    """Encode commands for the other ranks, without a trainer's tensors, which follow later."""
    return encode([_without_tensors(command) for command in commands]) if commands else b""
