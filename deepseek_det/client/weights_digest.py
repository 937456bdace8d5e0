"""The digest of a checkpoint's tensors. It is part of the transcript format, so it never changes.

The files are read, not mapped: a trainer that overwrites one must not kill the server.
"""

import asyncio
import hashlib
import json
import logging
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..config.files import model_folder, read_json

logger = logging.getLogger(__name__)

DUMMY = "dummy"  # random weights follow from the fingerprint
UNKNOWN = "unknown"  # no file holds them
READ_BYTES = 2**23
THREADS = 8


def digest(values: Iterable[Any]) -> str:
    """Of JSON values, however they were spelt:
    a tool that rewrites a file may sort keys, or turn 1.0 into 1.
    """
    total = hashlib.sha256()
    for value in values:
        plain = json.loads(
            json.dumps(value), parse_float=lambda text: int(x) if (x := float(text)) % 1 == 0 else x
        )
        total.update(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode() + b"\n")
    return f"sha256:{total.hexdigest()}"


class _Stored(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    path: Path
    start: int
    stop: int


def _stored_in(path: Path) -> Iterable[_Stored]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(size, path.stat().st_size)))
    for name, entry in entries.items():
        if name != "__metadata__":
            start, stop = (8 + size + offset for offset in entry["data_offsets"])
            yield _Stored(name, entry["dtype"], entry["shape"], path, start, stop)


def _tensors(folder: Path) -> list[_Stored]:
    """Those that the loader reads, of a folder that it has accepted."""
    single = "model.safetensors"
    homes = read_json(folder / f"{single}.index.json", optional=True).get("weight_map", {})
    if (folder / single).exists() and single not in homes.values():
        homes = {}
    found = {
        tensor.name: tensor
        for name in sorted(set(homes.values())) or [single]
        for tensor in _stored_in(folder / name)
        if homes.get(tensor.name, name) == name
    }
    return sorted(found.values())


def _describe(stopping: threading.Event, tensor: _Stored) -> list[object]:
    content = hashlib.sha256()
    with tensor.path.open("rb") as file:
        file.seek(tensor.start)
        for start in range(tensor.start, tensor.stop, READ_BYTES):
            if stopping.is_set():
                raise InterruptedError
            content.update(file.read(min(READ_BYTES, tensor.stop - start)))
    return [tensor.name, tensor.dtype, tensor.shape, content.hexdigest()]


def weights_digest(folder: Path, stopping: threading.Event | None = None) -> str:
    """Of each tensor's name, type, shape and bytes, in order of name:
    how files share them out does not matter.
    """
    with ThreadPoolExecutor(THREADS) as pool:  # reading and hashing free the GIL
        return digest(pool.map(partial(_describe, stopping or threading.Event()), _tensors(folder)))


def _stamps(model_path: str) -> list[object]:
    """Empty for a repository of the hub, whose files never change."""
    try:
        paths = sorted(Path(model_path).expanduser().glob("*.safetensors*"))
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, paths)]
    except OSError:
        return []


class ServedWeights:
    """One set of weights, from its load to the next update. Make it as soon as they are loaded."""

    def __init__(
        self,
        model_path: str,
        load_format: str,
        revision: str | None,
        updates: int,
        stopping: threading.Event,
    ) -> None:
        self.model_path = model_path
        self.load_format = load_format
        self.revision = revision
        self.updates = updates  # that came before it
        self._stopping = stopping
        self.known_digest = {"dummy": DUMMY, "tensor": UNKNOWN}.get(load_format)
        self._stamps = [] if self.known_digest else _stamps(model_path)
        self._hashing: asyncio.Task[str] | None = None

    def _hash(self) -> str:
        logger.info("Hashing the weights from %s", self.model_path)
        try:
            found = weights_digest(model_folder(self.model_path, self.revision), self._stopping)
            if _stamps(self.model_path) == self._stamps:
                return found
            problem = "its files have changed since they were loaded"
        except InterruptedError:
            return UNKNOWN
        except (OSError, ValueError, LookupError) as error:
            problem = str(error)
        logger.warning("The weights from %s have no digest: %s", self.model_path, problem)
        return UNKNOWN

    async def digest(self) -> str:
        """The first call starts the work, which goes on if its caller leaves."""
        if self.known_digest is None:
            self._hashing = self._hashing or asyncio.create_task(asyncio.to_thread(self._hash))
            self.known_digest = await asyncio.shield(self._hashing)
        return self.known_digest

    async def digest_if_quick(self) -> str | None:
        """Only the call that starts the work waits for it, and no longer than a second."""
        if self._hashing:
            return self._hashing.result() if self._hashing.done() else None
        try:
            return await asyncio.wait_for(self.digest(), 1)
        except TimeoutError:
            return None
