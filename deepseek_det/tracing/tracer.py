"""Collects the values of a forward pass into a `Trace`."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..distributed.parallel import Parallel
from ..errors import RequestError
from ..weights.hashing import SLAB, row_hashes
from .records import MOST_POSITIONS, MOST_TOKENS, Operation, Trace


def check_request(
    input_ids: Sequence[int], positions: Sequence[int], vocab_size: int, context_length: int
) -> None:
    longest = min(MOST_TOKENS, context_length)
    if not 0 < len(input_ids) <= longest:
        raise RequestError(f"input_ids must have 1 to {longest} tokens, not {len(input_ids)}")
    if not 0 <= min(input_ids) <= max(input_ids) < vocab_size:
        raise RequestError(f"input_ids must be from 0 to {vocab_size - 1}")
    if len(positions) > MOST_POSITIONS or not all(0 <= at < len(input_ids) for at in positions):
        raise RequestError(
            f"positions must be at most {MOST_POSITIONS} numbers from 0 to {len(input_ids) - 1}"
        )


def _as_bytes(parts: list[Tensor], dtype: str) -> bytes:
    return torch.cat(parts).cpu().numpy().astype(dtype).tobytes() if parts else b""


class Tracer:
    """Takes one sequence, whole or in chunks. Every rank makes the same calls."""

    def __init__(
        self, positions: Sequence[int], operation: str | None, parallel: Parallel | None = None
    ) -> None:
        self.parallel = parallel or Parallel()
        self.chunk = range(0)  # the positions of the pass that is running
        self.layer: int | None = None
        self._positions = sorted(set(positions))
        self._kept_operation = operation
        self._operations: dict[str, Operation] = {}
        self._hashes: dict[str, list[Tensor]] = defaultdict(list)
        self._values: dict[str, list[Tensor]] = defaultdict(list)

    def _whole(self, own: Tensor, shares: int) -> Tensor:
        """Join the ranks' columns. With fewer shares than ranks, neighbours hold copies of one."""
        if shares == 1:
            return own
        ranks = self.parallel.shard.size
        by_rank = self.parallel.gather(own.contiguous()).unflatten(1, (ranks, -1))
        return by_rank[:, :: ranks // shares].flatten(1)

    def record(
        self,
        name: str,
        value: Tensor,
        weights: Iterable[str] = (),
        shares: int = 1,
        stage: str = "",
    ) -> None:
        """Take a value [tokens, ...]. This rank has one of `shares` equal parts of its columns."""
        whole = self._whole(value.detach().flatten(1), shares)
        width = whole.shape[1]
        key = stage or name
        if key not in self._operations:
            self._operations[key] = Operation(name, self.layer, width, list(weights), stage)
        for slab in whole.split(max(SLAB // width, 1)):
            self._hashes[key].append((row_hashes(slab, [range(width)]) >> 32).int())
        rows = [at - self.chunk.start for at in self._positions if at in self.chunk]
        if rows and (stage or name == self._kept_operation):
            self._values[key].append(whole[rows].float())

    def finish(self, fingerprint: str | None = None) -> Trace:
        for key, operation in self._operations.items():
            operation.hashes = _as_bytes(self._hashes[key], "<u4")
            operation.values = _as_bytes(self._values[key], "<f4")
        operations = list(self._operations.values())
        return Trace(operations, fingerprint, self._stray_ranks(operations))

    def _stray_ranks(self, operations: list[Operation]) -> list[tuple[int, str]]:
        """Compare the ranks, as much is computed by each of them, or by each attention group."""
        by_rank = self.parallel.exchange([zlib.crc32(item.hashes) for item in operations])
        strays = []
        for rank, sums in enumerate(by_rank):
            rows = zip(operations, sums, by_rank[0], strict=True)
            if name := next((item.name for item, own, first in rows if own != first), None):
                strays.append((rank, name))
        return strays
