"""Which tokens the last layers may leave out. `runner/narrowing.py` then leaves them out."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..layers.cache_spec import CacheSpec


class Cone(NamedTuple):
    """The last layers of a model, whose output only the tokens near a wanted one need.

    All but the first of them keep nothing but a window. So nothing reads the last layer's output
    for a token up to one window before a wanted one, or the last two layers' up to two windows
    before it, and so on.
    """

    layers: int = 1
    window: int = 1

    @staticmethod
    def of(specs: Sequence[CacheSpec]) -> "Cone":
        if not specs[0].paged_window:
            return LAST_LAYER_ALONE
        windowed = list(takewhile(lambda spec: spec.slot_bytes == 0, reversed(specs[1:])))
        return Cone(1 + len(windowed), specs[0].paged_window)

    @property
    def length(self) -> int:
        """How many tokens before a wanted one pass some of the layers."""
        return (self.layers - 1) * self.window

    def idle_layers(self, distances: np.ndarray) -> np.ndarray:
        """Count the last layers whose output nothing reads, this far before a wanted token."""
        return np.clip(-(-distances // self.window), 0, self.layers)


LAST_LAYER_ALONE = Cone()
