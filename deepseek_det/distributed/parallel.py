"""The ranks' layout and their collectives. `group.py` answers for several ranks; this, for one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import RequestError, StartupError

logger = logging.getLogger(__name__)


class Shard(NamedTuple):
    rank: int = 0
    size: int = 1

    def of(self, count: int, what: str, unit: int = 1, start: int = 0) -> range:
        """This rank's share of `count` things, each `unit` rows long."""
        if count % self.size:
            raise StartupError(f"--tp-size {self.size} does not divide the model's {count} {what}")
        rows = count // self.size * unit
        return range(start + self.rank * rows, start + (self.rank + 1) * rows)


class Parallel:
    """Every rank makes the same calls in the same order. Only bytes cross ranks, never a sum."""

    shard = Shard()
    neighbours = 1  # the ranks that draw on this one's memory, itself included
    capturable = True  # whether a CUDA graph may hold a gather

    def gather(self, x: Tensor) -> Tensor:
        """Join the ranks' columns of [tokens, columns], in rank order."""
        return x

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor. The others pass one of its shape and type, perhaps a meta tensor."""
        return tensor

    def broadcast_bytes(self, data: bytes = b"") -> bytes:
        """Rank 0's bytes."""
        return data

    def exchange(self, value: Any) -> list[Any]:
        """Each rank's value, in rank order. It must survive JSON."""
        return [value]

    def barrier(self) -> None:
        self.exchange(None)

    def check(self) -> None:
        """Raise EngineError if a rank has been lost."""

    def close(self, failure: str | None = None) -> None:
        """On rank 0, stop the others."""

    @contextmanager
    def unanimous(self) -> Iterator[None]:
        """If the block fails on any rank, raise RequestError on all.

        It must make no collective, and change nothing that is served: the engine goes on.
        """
        refusal = None
        try:
            yield
        except (RequestError, StartupError) as error:
            refusal = str(error)
        except Exception as error:
            logger.exception("A control failed, and is refused")
            refusal = f"{type(error).__name__}: {error}"
        for rank, reason in enumerate(self.exchange(refusal)):
            if reason is not None:
                raise RequestError(f"rank {rank}: {reason}" if rank else reason)
