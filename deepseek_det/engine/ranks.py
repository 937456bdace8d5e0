"""What a core asks of the ranks that share its model. `group.py` answers for several; this answers for one."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..errors import EngineError, RequestError, StartupError
from ..models.weights import Shard
from ..server_args import ServerArgs
from .messages import Command
from .processes import Followers
from .topology import local_ranks, meeting_place

logger = logging.getLogger(__name__)


class Ranks:
    """Every rank makes the same calls in the same order."""

    shard = Shard()
    neighbours = 1  # the ranks that draw on this one's memory, itself included
    capturable = True  # whether a CUDA graph may hold a gather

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

    def close(self, failure: str | None = None) -> None:
        """On rank 0, stop the others."""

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


def follow(args: ServerArgs) -> None:
    """Run the ranks of a machine other than 0 until machine 0 shuts down. Any other ending is an EngineError."""
    ranks, (host, port) = local_ranks(args), meeting_place(args)
    logger.info("Ranks %d to %d are joining %s:%d", ranks[0], ranks[-1], host, port)
    followers = Followers(args, ranks)
    try:
        while not followers.any_ended():
            time.sleep(0.1)
        failure = followers.failure() or (followers.failure(innocent=(0,)) and "a rank on another machine failed")
    finally:
        followers.stop()
    if failure:
        raise EngineError(failure)
