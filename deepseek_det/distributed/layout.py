"""Which share of the model, and of the requests, falls to each rank."""

from typing import NamedTuple

from ..config.server_args import ServerArgs
from ..errors import StartupError


class Shard(NamedTuple):
    rank: int = 0
    size: int = 1
    flags: str = "--tp-size"  # the flags that set the size, which a refusal names

    def of(self, count: int, what: str, unit: int = 1, start: int = 0) -> range:
        """Return this rank's share of `count` things, each `unit` rows long."""
        if count % self.size:
            raise StartupError(
                f"{self.flags} {self.size} does not divide the model's {count} {what}"
            )
        rows = count // self.size * unit
        return range(start + self.rank * rows, start + (self.rank + 1) * rows)


class ExpertShard(NamedTuple):
    """A rank's share of the routed experts, where tokens have to travel to them."""

    experts: Shard
    columns: Shard  # of each of those experts


class Layout(NamedTuple):
    """`tp` ranks form `dp` attention groups, and also `ep` expert groups, each of neighbours.

    An attention group serves its own requests, and shares out all but the routed experts.
    """

    tp: int = 1
    dp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, args: ServerArgs) -> "Layout":
        return cls(args.tp_size, args.dp_size, args.ep_size)

    def __str__(self) -> str:
        flags = f"--tp-size {self.tp}"
        if self.dp > 1:
            flags += f" --dp-size {self.dp} --enable-dp-attention"
        if self.ep > 1:
            flags += f" --ep-size {self.ep}"
        return flags

    def _place(self, rank: int, groups: int, flag: str) -> tuple[Shard, Shard]:
        """Return which group the rank is in, and which member of it."""
        if self.tp % groups:
            raise StartupError(f"{flag} {groups} does not divide --tp-size {self.tp}")
        members = self.tp // groups
        flags = "--tp-size" if groups == 1 else f"--tp-size / {flag} ="
        return Shard(rank // members, groups, flag), Shard(rank % members, members, flags)

    def requests(self, rank: int) -> Shard:
        """Return the rank's attention group. Its number is SGLang's DP rank."""
        return self._place(rank, self.dp, "--dp-size")[0]

    def attention(self, rank: int) -> Shard:
        """Return the rank's place in its attention group."""
        return self._place(rank, self.dp, "--dp-size")[1]

    def experts(self, rank: int) -> ExpertShard | None:
        """Return the rank's share of the experts, or None if no token has to travel to them."""
        if self.dp == self.ep == 1:
            return None
        return ExpertShard(*self._place(rank, self.ep, "--ep-size"))
