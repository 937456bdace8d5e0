"""Moves a table's weights to the host and back. The layers' views stay valid; addresses change."""

from collections.abc import Callable

import torch

from .table import WeightTable


class HostCopy:
    """A copy of the weights. Between `free` and `restore`, nothing may touch the originals."""

    def __init__(self, table: WeightTable, note_progress: Callable[[], None]) -> None:
        self._note_progress = note_progress
        self._copies = []
        for storage in table.storages():
            copy = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
            self._copies.append((storage, copy))
            note_progress()

    def free(self) -> None:
        for storage, _ in self._copies:
            storage.resize_(0)

    def restore(self) -> None:
        for storage, copy in self._copies:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
            self._note_progress()
