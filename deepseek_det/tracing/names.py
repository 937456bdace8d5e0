"""Finds the checkpoint's names for a weight that an operation is given."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from deepseek_det_kernels.weight_formats import tensors_of

from ..weights.formats import Piece
from ..weights.table import WeightTable


def module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _addresses(weight: Any) -> list[int]:
    while isinstance(weight, tuple):  # a trainer's weight is known by the first of its parts
        weight = weight[0]
    return [tensor.data_ptr() for tensor in tensors_of(weight)]


class WeightNames:
    """Knows weights by their addresses, so that a view of one has its names too."""

    def __init__(self, tensor_names: Iterable[str] = ()) -> None:
        self._tensor_names = sorted(tensor_names)
        self._starts: list[int] = []
        self._pieces: dict[int, list[Piece]] = {}

    @classmethod
    def of_table(cls, table: WeightTable) -> "WeightNames":
        by_storage = defaultdict(list)
        for placements in table.placements.values():
            for piece, _, target in placements:
                for tensor in () if target is None else tensors_of(target):
                    start = tensor.untyped_storage().data_ptr()
                    by_storage[start].append((tensor.data_ptr(), piece))
        names = cls(table.placements)
        for start, placed in by_storage.items():
            names._add(start, [piece for _, piece in sorted(placed, key=lambda item: item[0])])
        return names

    def _add(self, start: int, pieces: list[Piece]) -> None:
        bisect.insort(self._starts, start)
        self._pieces[start] = pieces

    def add(self, weight: Any, pieces: Iterable[Piece]) -> None:
        self._add(_addresses(weight)[0], list(pieces))

    def _at(self, address: int) -> list[Piece]:
        return self._pieces[self._starts[bisect.bisect_right(self._starts, address) - 1]]

    def pieces(self, weight: Any) -> list[Piece]:
        """Return the pieces that a weight stacks, in the order of its rows."""
        return self._at(_addresses(weight)[0])

    def of(self, *weights: Any) -> list[str]:
        """Return the names of the weights' tensors. A weight may be None."""
        addresses = [at for weight in weights if weight is not None for at in _addresses(weight)]
        return list(dict.fromkeys(piece.name for at in addresses for piece in self._at(at)))

    def under(self, module: str) -> list[str]:
        """Return the names of all of a module's tensors, whichever rank holds them."""
        start, stop = (bisect.bisect_left(self._tensor_names, module + end) for end in "./")
        return self._tensor_names[start:stop]
