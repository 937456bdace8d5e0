"""The 64-bit hash of a context, which picks the noise for the token that follows it.

The hash is the sum, modulo 2^64, of one term for each token. The order of adding does not matter,
so the host hashes the tokens that it knows, and the device adds those that only it has.
"""

from typing import TypeVar

import numpy as np
from torch import Tensor

Integers = TypeVar("Integers", np.ndarray, Tensor)

# SplitMix64's multipliers (Steele et al., 2014), as signed integers.
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64


def _xor_shift(x: Integers, bits: int) -> Integers:
    return x ^ (x >> bits & (1 << 64 - bits) - 1)  # the mask drops the copies of the sign


def hash_terms(token_ids: Integers, positions: Integers) -> Integers:
    """Each token's term: SplitMix64's mix of its position and its id. `positions` are int64."""
    x = (positions + 1 << 32) + token_ids
    x = _xor_shift(x, 30) * FIRST_MULTIPLIER
    x = _xor_shift(x, 27) * SECOND_MULTIPLIER
    return _xor_shift(x, 31)


def context_hash(token_ids: np.ndarray) -> int:
    return int(hash_terms(token_ids, np.arange(len(token_ids))).sum())
