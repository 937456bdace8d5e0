"""Token ids with their log-probs, compared bit for bit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ..transcripts.format import exact


@dataclass(frozen=True)
class ScoredTokens:
    """A run of tokens. Two runs are equal if their ids and their log-probs' bits are."""

    token_ids: tuple[int, ...]
    bits: tuple[str, ...]
    text: str = field(default="", compare=False)

    @classmethod
    def of(cls, entries: Iterable[Sequence[Any]], text: str = "") -> Self:
        """Make one from `[logprob, token_id, ...]` entries."""
        entries = list(entries)
        return cls(
            tuple(entry[1] for entry in entries), tuple(exact(entry[0]) for entry in entries), text
        )

    def _logprob(self, index: int) -> str:
        return "none" if self.bits[index] == "none" else repr(float.fromhex(self.bits[index]))

    def first_changed_token(self, other: "ScoredTokens") -> int | None:
        if self.token_ids == other.token_ids:
            return None
        pairs = list(zip(self.token_ids, other.token_ids, strict=False))
        return next(
            (index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs)
        )

    def difference(self, other: "ScoredTokens") -> str | None:
        """Describe the first difference, with this sample's value first. Tokens count from 0."""
        changed = self.first_changed_token(other)
        for index in range(len(self.bits) if changed is None else changed):
            if self.bits[index] != other.bits[index]:
                found = (
                    f"token {index} has log-prob {self._logprob(index)}, "
                    f"then {other._logprob(index)}"
                )
                return found if changed is None else f"{found}; the tokens part at {changed}"
        if changed is None:
            return None
        if changed == min(len(self.token_ids), len(other.token_ids)):
            return f"it has {len(self.token_ids)} tokens, then {len(other.token_ids)}"
        return (
            f"token {changed} is id {self.token_ids[changed]}, then id {other.token_ids[changed]}"
        )
