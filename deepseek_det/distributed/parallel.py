"""A rank's place among the others, and the collectives that layers and the engine call.

`Parallel` is a lone rank, `Sharded` splits the layers, and `group.py` connects the processes.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor

from deepseek_det_kernels.weight_formats import Rows

from ..errors import RequestError, StartupError
from .dispatch import Dispatcher
from .layout import Shard
from .packing import Encode

if TYPE_CHECKING:  # a lone rank needs no torch.distributed
    from .trials import Trial

logger = logging.getLogger(__name__)


class Parallel:
    """Every rank makes the same calls in the same order. Collectives only move bytes."""

    world = Shard()  # its place among all ranks
    shard = Shard()  # its place in its attention group, whose ranks have the same tokens
    requests = Shard()  # which attention group that is
    shared_tokens = 0  # how many tokens that group shares out; 0 if each rank has all
    dispatches = False  # whether tokens travel to their experts
    dispatcher: Dispatcher  # only if they do
    neighbours = 1  # the ranks that share this one's memory, itself included

    def gather(self, x: Tensor) -> Tensor:
        """Join the attention group's columns of [tokens, columns], in rank order."""
        return x

    def gather_input(self, x: Tensor, encode: Encode) -> Rows:
        """Gather the input of a product, perhaps in the smaller form that `encode` gives."""
        return x

    def sharing_tokens(self, count: int) -> "Parallel":
        """Return the collectives for the layers of a step of `count` tokens.

        In a large step, each rank of the attention group keeps the residual of only its own share
        of the tokens. It then does the norms, the routing and the unsharded products for those.
        """
        return self

    def own_tokens(self, x: Tensor) -> Tensor:
        """Return this rank's share of a tensor that has a row for every token."""
        return x

    def all_tokens(self, x: Tensor) -> Tensor:
        """Join the ranks' shares of the tokens."""
        return x

    def all_tokens_of(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        """As `all_tokens`, for several narrow matrices in one collective."""
        return matrices

    def all_inputs(self, x: Tensor, encode: Encode) -> Rows:
        """As `all_tokens`, for the input of a product, perhaps in the form that `encode` gives."""
        return x

    def gather_output(self, x: Tensor) -> Tensor:
        """Join the ranks' columns of a block's output, for this rank's share of the tokens."""
        return self.gather(x)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Return rank 0's tensor. The others pass one of its shape and type, perhaps a meta one."""
        return tensor

    def broadcast_bytes(self, data: bytes = b"") -> bytes:
        """Return rank 0's bytes. Rank 0 does not wait for the others."""
        return data

    def collect_bytes(self, data: bytes) -> list[bytes]:
        """Return to rank 0 the bytes of each attention group's first rank. Only rank 0 waits."""
        return [data]

    def exchange(self, value: Any) -> list[Any]:
        """Return each rank's value, in rank order. The value must survive JSON."""
        return [value]

    def exchange_integers(self, values: list[int]) -> list[list[int]]:
        """Return each rank's integers, in one collective. All ranks give equally many."""
        return [values]

    def trials(self, size: int) -> Iterable["Trial"]:
        """Return each kind of collective that this layout uses, on about `size` known bytes."""
        return ()

    def rehearsal(self) -> AbstractContextManager[None]:
        """In the block, the layers' collectives send nothing, and return unwritten tensors."""
        return nullcontext()

    def watched(self) -> AbstractContextManager[None]:
        """If the block makes no progress for --watchdog-timeout, every rank stops."""
        return nullcontext()

    def excused(self) -> AbstractContextManager[None]:
        """The watchdog leaves this block alone, as what it waits for has its own time limit."""
        return nullcontext()

    def note_progress(self) -> None:
        """Tell the watchdog that long work without collectives has got further."""

    def set_alarm(self, alarm: Callable[[str], None]) -> None:
        """Have the watchdog's thread pass its verdict to `alarm`, since this thread may hang."""

    def barrier(self) -> None:
        self.exchange(None)

    def check(self) -> None:
        """Raise EngineError if a rank has been lost."""

    def close(self, failure: str | None = None) -> None:
        """On rank 0, stop the other ranks."""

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
