"""The files of --transcript-dir, which users may archive, move or delete while the server runs."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path

from ..errors import StartupError
from .format import Header, encode, private

logger = logging.getLogger(__name__)

PROBE_BYTES = 2**16


def _for_appending(path: str, flags: int) -> int:
    """Open so that a file which is emptied just before a write gets no hole, and looks changed."""
    return private(path, flags | os.O_APPEND)


class RecordingFolder:
    """Appends whole lines to a file that this object created, and never to any other.

    One thread at a time may use it.
    """

    def __init__(self, name: str) -> None:
        self._folder = Path(name).expanduser().absolute()
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--transcript-dir {name}: {error.strerror}") from None
        # Grows whenever lines that were made may be missing from the current file.
        self.epoch = 0
        self._number = 0
        self._header: Header | None = None
        self._file: FileIO | None = None
        self._size = 0
        self._lines = 0

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
        self.epoch += 1

    def _is_in_place(self) -> bool:
        """Tell whether the file still has its name, and holds just what was written to it."""
        if self._file is None:
            return False
        try:
            found = os.stat(self._file.name)
        except OSError:
            return False
        is_ours = os.path.samestat(found, os.fstat(self._file.fileno()))
        return is_ours and found.st_size == self._size

    def _create(self) -> FileIO:
        """Take a number above all earlier ones, so that no archived file gets a namesake."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        names = (re.match(r"(\d{6,9})\.jsonl", name) for name in os.listdir(self._folder))
        last = max([self._number, *(int(name[1]) for name in names if name)])
        for number in itertools.count(last + 1):  # other servers may share the folder
            with suppress(FileExistsError):
                file = FileIO(self._folder / f"{number:06}.jsonl", "x", opener=_for_appending)
                break
        self._number = number
        return file

    def _start_file(self, header: Header) -> None:
        self.close()
        self._file = file = self._create()
        self._header = header
        self._size = 0
        self._lines = 0
        try:
            self._write(encode(header))
        except OSError:
            self.close()
            os.unlink(file.name)
            self._number -= 1
            raise
        with suppress(OSError):  # some file systems cannot sync a folder
            descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        logger.info("Recording answers in %s", file.name)

    def _write(self, data: bytes, keep: bool = True) -> None:
        """Append and sync the data. If that fails, or without `keep`, it is cut off again."""
        assert self._file is not None
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
            os.fsync(self._file.fileno())
            self._size += len(data) if keep else 0
        finally:
            if self._file.tell() > self._size:
                self._file.truncate(self._size)
                self._file.seek(self._size)

    def append(self, header: Header, lines: Sequence[Callable[[int], bytes]]) -> None:
        """Store all lines under this header, or none. Each line is made from its index."""
        for _ in range(3):
            if header != self._header or not self._is_in_place():
                self._start_file(header)
            try:
                self._write(b"".join(make(index) for index, make in enumerate(lines, self._lines)))
            except Exception:
                self.epoch += 1
                raise
            self._lines += len(lines)
            if self._is_in_place():  # or it may have been copied away before these lines came
                return
        raise OSError("its files are removed or changed as soon as they are written")

    def probe(self, header: Header) -> None:
        """Raise OSError unless there is room for more lines."""
        self.append(header, [])
        self._write(b"\n" * PROBE_BYTES, keep=False)
