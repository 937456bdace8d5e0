"""Log-probs for a server that records. The front end gets them in one piece, at an answer's end."""

import base64
import struct
from dataclasses import dataclass, field, replace

from ..scheduler.request import OutputDelta, Request
from .messages import KeptLogprobs


@dataclass
class _Kept:
    are_asked_for: bool
    logprobs: list[float] = field(default_factory=list)


class LogprobKeeper:
    def __init__(self) -> None:
        self._kept: dict[int, _Kept] = {}

    def admit(self, request: Request) -> Request:
        self._kept[request.id] = _Kept(request.params.return_logprob)
        return replace(request, params=replace(request.params, return_logprob=True))

    def take(self, delta: OutputDelta) -> list[KeptLogprobs]:
        """Keep the delta's log-probs, and drop those not asked for. Returns events to go first."""
        kept = self._kept[delta.id]
        kept.logprobs += [entry.logprob for entry in delta.output_logprobs]
        if not kept.are_asked_for:
            delta.output_logprobs = []
        if not delta.finish:
            return []
        del self._kept[delta.id]
        packed = struct.pack(f"<{len(kept.logprobs)}f", *kept.logprobs)
        return [KeptLogprobs(delta.id, base64.b64encode(packed).decode())]
