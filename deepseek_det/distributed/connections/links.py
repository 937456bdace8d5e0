"""TCP connections from rank 0 to each other rank, for messages that go one way.

Unlike a collective, a message does not make its sender wait for the receiver.
"""

import socket
from collections.abc import Callable

GLANCE_SECONDS = 0.5
LENGTH_BYTES = 8


class Link:
    """One end of a connection. While a call waits, it calls `check`, which may raise to end it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(GLANCE_SECONDS)
        self._connection = connection

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def send(self, data: bytes, check: Callable[[], None]) -> None:
        rest = memoryview(len(data).to_bytes(LENGTH_BYTES) + data)
        while rest:
            try:
                rest = rest[self._connection.send(rest) :]
            except TimeoutError:
                check()

    def receive(self, check: Callable[[], None], most_bytes: int | None = None) -> bytes:
        length = int.from_bytes(self._read(LENGTH_BYTES, check))
        if most_bytes is not None and length > most_bytes:
            raise ConnectionError("the message is too long")
        return self._read(length, check)

    def _read(self, length: int, check: Callable[[], None]) -> bytes:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            try:
                count = self._connection.recv_into(rest)
            except TimeoutError:
                check()
                continue
            if not count:
                raise ConnectionError("the connection was closed")
            rest = rest[count:]
        return bytes(data)
