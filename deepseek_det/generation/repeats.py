"""Which noise a request gets when it is sent again, or when another prompt has its seed."""

import hashlib
import logging
from array import array
from collections import OrderedDict

from ..sampling.params import SamplingParams
from ..scheduler.request import Request
from . import limits
from .origin import Origin

logger = logging.getLogger(__name__)

# A prompt's seed has 53 bits, which every JSON reader keeps: a set bit, a mark, and the rest.
MARK_BITS = 15
OWN_BITS = 37


def prompt_digest(prompt: list[int]) -> bytes:
    return hashlib.sha256(array("i", prompt)).digest()


def prompt_seed(seed: int, digest: bytes) -> int:
    """The seed of one prompt. It bears the prompt's mark, so that it is kept when it is sent back.

    Answers follow from this definition, so it must never change.
    """
    mark = 1 << MARK_BITS | int.from_bytes(digest[:2]) >> 1
    if seed >> OWN_BITS == mark:
        return seed
    mixed = hashlib.sha256(digest + seed.to_bytes(8, signed=True)).digest()
    return mark << OWN_BITS | int.from_bytes(mixed[:8]) % 2**OWN_BITS


def repeat_key(digest: bytes, params: SamplingParams, stops: list[str]) -> str:
    """Equal for requests that can take one another's answers."""
    return hashlib.sha256(digest + ascii((params, sorted(stops))).encode()).hexdigest()[:32]


class Repeats:
    """Counts the samples that each recent request has had."""

    def __init__(self, are_independent: bool) -> None:
        self._are_independent = are_independent
        self._counts: OrderedDict[str, int] = OrderedDict()
        self._has_warned = False

    def clear(self) -> None:
        self._counts.clear()

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            logger.warning("%s", message)
        self._has_warned = True

    def _count(self, key: str) -> int:
        count = self._counts.pop(key, 0)
        self._counts[key] = (count + 1) % (limits.SAMPLE_INDEX + 1)
        if len(self._counts) > limits.COUNTED_REQUESTS:
            self._counts.popitem(last=False)
            if self._are_independent:
                self._warn(
                    f"Only the last {limits.COUNTED_REQUESTS} different requests are counted, so "
                    "an older one will repeat its samples; send sample_index to choose them"
                )
        return count

    def sample_index(self, request: Request) -> int:
        """Call it once for each sample that the engine takes."""
        origin = request.output
        key = origin.repeat_key if isinstance(origin, Origin) else ""
        if key and self._are_independent:
            return self._count(key)
        own = request.params.sample_index
        if key and own == 0 and not self._has_warned and self._count(key):
            self._counts.clear()
            self._warn(
                "A sampled request was repeated with the same seed, so it gets the same answer. "
                "For pass@k or an RL group, use --independent-samples, n, or a seed for each"
            )
        return own
