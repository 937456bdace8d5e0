"""Collectives on known bytes, with which a rank checks and times its channels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .connections.channel import Channel

PERIOD = 4099  # of a pattern. It is prime, so that a misplaced block of any usual size shows.


class Trial(NamedTuple):
    """One collective of one size. The bytes change with each round, so that stale ones show."""

    kind: str
    ranks: int
    size: int  # about how many bytes go from one rank to another
    send: Callable[[Tensor], Tensor]
    given: Callable[[int], Tensor]  # this rank's input in a round
    expected: Callable[[int], Tensor]


def _pattern(size: int, device: torch.device, *seeds: int) -> Tensor:
    """Return bytes that differ by position and by seeds, and are the same on every rank."""
    offset = sum((seed + 1) * 1009**place for place, seed in enumerate(seeds))
    numbers = (torch.arange(PERIOD, device=device) + offset * 7919) % 2**31
    return ((numbers * numbers % 1000003) % 256).to(torch.uint8).repeat(size // PERIOD + 1)[:size]


def trials(
    channel: Channel, rank: int, size: int, device: torch.device, all_to_all: bool
) -> Iterator[Trial]:
    """Yield each kind of collective, for the member `rank` of the channel."""
    members = range(channel.size)
    trial = partial(Trial, ranks=channel.size, size=size)

    def own(sender: int, turn: int) -> Tensor:
        return _pattern(size, device, turn, sender)

    def gathered(turn: int) -> Tensor:
        return torch.stack([own(sender, turn) for sender in members])

    def broadcast(x: Tensor) -> Tensor:
        channel.broadcast(x)
        return x

    def length(sender: int, receiver: int) -> int:
        return size + (sender + 2 * receiver) % 3 * 16  # uneven, as the experts' loads are

    def joined(pairs: list[tuple[int, int]], turn: int) -> Tensor:
        return torch.cat([_pattern(length(*pair), device, turn, *pair) for pair in pairs])

    yield trial("all-gather", send=channel.stacked, given=partial(own, rank), expected=gathered)
    yield trial("broadcast", send=broadcast, given=partial(own, rank), expected=partial(own, 0))
    if all_to_all:
        leaving = [(rank, other) for other in members]
        arriving = [(other, rank) for other in members]
        sent, received = ([length(*pair) for pair in pairs] for pairs in (leaving, arriving))
        yield trial(
            "all-to-all",
            send=lambda x: channel.all_to_all(x, sent, received),
            given=partial(joined, leaving),
            expected=partial(joined, arriving),
        )
