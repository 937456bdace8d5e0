"""The layers' collectives in one layout, over any kind of channel."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch.nn.functional as F
from torch import Tensor

from deepseek_det_kernels.weight_formats import Rows

from .dispatch import Dispatcher
from .layout import Layout, Shard
from .packing import Collectives, Encode, all_gather, gather_encoded, gather_input, side_by_side
from .parallel import Parallel

# Tokens. Sharing them out takes more collectives, which fewer would not repay.
FEWEST_SHARED = 1024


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
            gather = partial(gather_input, self._by_size.get(experts.columns.size))
            self.dispatcher = Dispatcher(layout, rank, experts, self._by_size[layout.tp], gather)

    def gather(self, x: Tensor) -> Tensor:
        return all_gather(self._attention, [x], self.shard.size)[0] if self._attention else x

    def gather_input(self, x: Tensor, encode: Encode) -> Rows:
        return gather_input(self._attention, x, encode)

    def sharing_tokens(self, count: int) -> Parallel:
        if self.shard.size == 1 or count < FEWEST_SHARED:
            return self
        view = copy.copy(self)
        view.shared_tokens = count
        return view

    def _in_equal_shares(self, x: Tensor) -> Tensor:
        """Pad [tokens, ...] with zeros, and cut it into [ranks, a share of the tokens, ...]."""
        if spare := -len(x) % self.shard.size:
            x = F.pad(x, (0, 0) * (x.dim() - 1) + (0, spare))
        return x.unflatten(0, (self.shard.size, -1))

    def own_tokens(self, x: Tensor) -> Tensor:
        return self._in_equal_shares(x)[self.shard.rank] if self.shared_tokens else x

    def all_tokens(self, x: Tensor) -> Tensor:
        if not self.shared_tokens:
            return x
        return cast(Collectives, self._attention).stacked(x).flatten(0, 1)[: self.shared_tokens]

    def all_tokens_of(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.shared_tokens:
            return matrices
        padded = all_gather(cast(Collectives, self._attention), matrices, 1)
        return [matrix[: self.shared_tokens] for matrix in padded]

    def all_inputs(self, x: Tensor, encode: Encode) -> Rows:
        if not self.shared_tokens:
            return x
        padded, _ = gather_encoded(cast(Collectives, self._attention), x, encode, 1)
        return padded[: self.shared_tokens]

    def gather_output(self, x: Tensor) -> Tensor:
        if not self.shared_tokens:
            return self.gather(x)
        shares = self._in_equal_shares(x)
        sizes = [shares[0].numel()] * len(shares)
        arrived = cast(Collectives, self._attention).all_to_all(shares, sizes, sizes)
        return side_by_side(arrived.view(shares.shape))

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
