"""What a core asks of the ranks that share its model. `group.py` answers for several; this answers for one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..errors import RequestError, StartupError
from ..models.weights import Shard
from .messages import Command


class Ranks:
    """Every rank makes the same calls in the same order."""

    shard = Shard()

    def exchange(self, value: Any) -> list[Any]:
        """Each rank's value, in rank order. It must survive JSON."""
        return [value]

    def gather(self, x: Tensor) -> Tensor:
        """Join the ranks' columns of [tokens, columns], in rank order."""
        return x

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor. The others pass one of its shape and type, which may be on the meta device."""
        return tensor

    def announce(self, commands: list[Command]) -> None:
        """On rank 0, have the others take a step with these commands."""

    def check(self) -> None:
        """Raise EngineError if a rank has been lost."""

    @contextmanager
    def unanimous(self) -> Iterator[None]:
        """If the block refuses on any rank, raise RequestError on all. It must not use the other ranks."""
        refusal = None
        try:
            yield
        except (RequestError, StartupError) as error:
            refusal = str(error)
        for rank, reason in enumerate(self.exchange(refusal)):
            if reason is not None:
                raise RequestError(f"rank {rank}: {reason}" if rank else reason)
