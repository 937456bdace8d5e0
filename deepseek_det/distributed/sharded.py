"""The layers' collectives in one layout, over any kind of channel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from deepseek_det_kernels.weight_formats import Rows

from .dispatch import Dispatcher
from .layout import Layout, Shard
from .packing import Collectives, Encode, all_gather, gather_encoded
from .parallel import Parallel


class _Silenceable:
    """A channel that sends nothing during a rehearsal, and returns unwritten tensors instead."""

    def __init__(self, channel: Collectives) -> None:
        self._channel = channel
        self.size = channel.size
        self.is_silent = False

    def stacked(self, x: Tensor) -> Tensor:
        return x.new_empty(self.size, *x.shape) if self.is_silent else self._channel.stacked(x)

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self.is_silent:
            return x.new_empty(sum(received))
        return self._channel.all_to_all(x, sent, received)


def _gather_input(channel: Collectives | None, x: Tensor, encode: Encode) -> Rows:
    return gather_encoded(channel, x, encode, channel.size)[0] if channel else x


class Sharded(Parallel):
    def __init__(self, layout: Layout, rank: int, connect: Callable[[Shard], Collectives]) -> None:
        """`connect` opens the channel to a set of neighbours, given this rank's place in it."""
        self.world = Shard(rank, layout.tp)
        self.shard = layout.attention(rank)
        self.requests = layout.requests(rank)
        experts = layout.experts(rank)
        self.dispatches = experts is not None
        self._by_size: dict[int, _Silenceable] = {}
        for member in (self.world, self.shard, experts.columns if experts else self.world):
            if member.size not in self._by_size and (member.size > 1 or layout.tp == 1):
                self._by_size[member.size] = _Silenceable(connect(member))
        self._attention = self._by_size.get(self.shard.size)
        if experts:
            gather = partial(_gather_input, self._by_size.get(experts.columns.size))
            self.dispatcher = Dispatcher(layout, rank, experts, self._by_size[layout.tp], gather)

    def gather(self, x: Tensor) -> Tensor:
        return all_gather(self._attention, [x], self.shard.size)[0] if self._attention else x

    def gather_input(self, x: Tensor, encode: Encode) -> Rows:
        return _gather_input(self._attention, x, encode)

    def _set_rehearsal(self, is_rehearsal: bool) -> None:
        for channel in self._by_size.values():
            channel.is_silent = is_rehearsal
        if self.dispatches:
            self.dispatcher.is_rehearsal = is_rehearsal

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        self._set_rehearsal(True)
        try:
            yield
        finally:
            self._set_rehearsal(False)
