"""Lets a stream write to its connection, past the layers of ASGI and h11."""

import asyncio

from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol


class Connection(H11Protocol):
    """Puts its transport into each request's state."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {"transport": transport}


class Wire:
    """For a chunked reply whose header has gone. h11 keeps no count of such a reply's chunks."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    @classmethod
    def of(cls, scope: Scope) -> "Wire | None":
        """HTTP/1.0 has no chunks, and another ASGI server shows no transport."""
        transport = scope.get("state", {}).get("transport")
        return cls(transport) if transport and scope["http_version"] == "1.1" else None

    def is_clear(self) -> bool:
        return not self._transport.get_write_buffer_size()

    def write(self, text: str) -> None:
        """The text is ASCII. An empty chunk would end the reply."""
        if text and not self._transport.is_closing():
            self._transport.write(f"{len(text):x}\r\n{text}\r\n".encode("ascii"))
