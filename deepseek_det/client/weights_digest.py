"""Hashes a checkpoint's tensors. Transcripts store the digest, so its definition never changes.

The tensors are read, not mapped, so that a trainer that overwrites a file cannot kill the server.
"""

import asyncio
import hashlib
import json
import logging
import math
import re
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ..config.files import model_folder, read_json

logger = logging.getLogger(__name__)

DUMMY = "dummy"  # random weights follow from the fingerprint
UNKNOWN = "unknown"  # stands for the digest of weights that changed before they were hashed
FROM_MEMORY = "memory-"  # starts a digest of the tensors as they are served, and not as stored
READ_BYTES = 2**23
THREADS = 8


def digest(values: Iterable[Any]) -> str:
    """Hash JSON values. A tool that sorts their keys, or turns 1.0 into 1, changes nothing."""
    total = hashlib.sha256()
    for value in values:
        plain = json.loads(
            json.dumps(value), parse_float=lambda text: int(x) if (x := float(text)) % 1 == 0 else x
        )
        total.update(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode() + b"\n")
    return f"sha256:{total.hexdigest()}"


def are_comparable(first: str, second: str) -> bool:
    """Tell whether two digests of weights are equal exactly if the weights are."""
    are_of_one_kind = first.startswith(FROM_MEMORY) == second.startswith(FROM_MEMORY)
    return are_of_one_kind and UNKNOWN not in (first, second)


class _Stored(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    path: Path
    start: int
    stop: int


def _stored_in(path: Path) -> Iterator[_Stored]:
    """Yield a file's tensors, last first. The format leaves no gaps between or after them."""
    stop = path.stat().st_size
    with safe_open(path, "numpy") as file:
        for name in reversed(file.offset_keys()):
            header = file.get_slice(name)
            dtype = header.get_dtype()
            bits = int(found[0]) if (found := re.search(r"\d+", dtype)) else 8  # BOOL has no digit
            start = stop - math.prod(header.get_shape()) * bits // 8
            yield _Stored(name, dtype, header.get_shape(), path, start, stop)
            stop = start


def _tensors(folder: Path) -> list[_Stored]:
    """List the tensors that the loader reads from a folder that it has accepted."""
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
    """Hash each tensor's name, type, shape and bytes, however the files share them out."""
    with ThreadPoolExecutor(THREADS) as pool:  # reading and hashing free the GIL
        return digest(pool.map(partial(_describe, stopping or threading.Event()), _tensors(folder)))


def _stamps(model_path: str) -> list[object]:
    """Return what changes when a folder's weights are rewritten. A hub commit has nothing."""
    try:
        paths = sorted(Path(model_path).expanduser().glob("*.safetensors*"))
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, paths)]
    except OSError:
        return []


class ServedWeights:
    """One set of weights, from their load to the next update. Create it as soon as they load."""

    def __init__(
        self,
        model_path: str,
        load_format: str,
        revision: str | None,
        updates: int,
        stopping: threading.Event,
        hash_tensors: Callable[[int], Awaitable[dict[str, str] | None]],
    ) -> None:
        """`hash_tensors` asks the engine, unless it has had another number of updates."""
        self.model_path = model_path
        self.load_format = load_format
        self.revision = revision
        self.updates = updates  # how many came before these weights
        self._stopping = stopping
        self._hash_tensors = hash_tensors
        self.known_digest = DUMMY if load_format == "dummy" else None
        self._stamps = [] if load_format in ("dummy", "tensor") else _stamps(model_path)
        self._hashing: asyncio.Task[str] | None = None

    def _hash_files(self) -> str:
        logger.info("Hashing the weights from %s", self.model_path)
        try:
            found = weights_digest(model_folder(self.model_path, self.revision), self._stopping)
            if _stamps(self.model_path) == self._stamps:
                return found
            problem = "its files have changed since they were loaded"
        except InterruptedError:
            return UNKNOWN
        except (OSError, ValueError, SafetensorError) as error:
            problem = str(error)
        logger.warning("The weights from %s have no digest: %s", self.model_path, problem)
        return UNKNOWN

    async def memory_digest(self) -> str:
        tensors = await self._hash_tensors(self.updates)
        if tensors is None:
            return UNKNOWN
        return FROM_MEMORY + await asyncio.to_thread(digest, sorted(tensors.items()))

    async def _hash(self) -> str:
        if self.load_format != "tensor":
            self.known_digest = await asyncio.to_thread(self._hash_files)
            return self.known_digest
        found = await self.memory_digest()
        if found == UNKNOWN:  # their memory may only be released, so the next caller tries again
            self._hashing = None
        else:
            self.known_digest = found
        return found

    async def digest(self) -> str:
        """Return the digest. The first call starts the hashing, which outlives its caller."""
        if self.known_digest is not None:
            return self.known_digest
        self._hashing = self._hashing or asyncio.create_task(self._hash())
        return await asyncio.shield(self._hashing)

    async def digest_if_quick(self) -> str | None:
        """Return the digest if it is ready. Only the first call waits, for at most a second."""
        if self._hashing:
            return self._hashing.result() if self._hashing.done() else None
        try:
            return await asyncio.wait_for(self.digest(), 1)
        except TimeoutError:
            return None
