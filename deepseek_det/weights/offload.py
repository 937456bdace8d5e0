"""Moves a table's weights to the host and back. The layers' views stay valid; addresses change."""

from collections.abc import Callable

import torch

from .table import WeightTable


def _irreplaceable(table: WeightTable) -> set[int]:
    """Return the addresses of the storages that must outlast a discard.

    An update may lack the optional tensors, and warm-ups look experts up in the tables of indices.
    """
    indices = (x for x in table.held_tensors() if x.dtype in (torch.int32, torch.int64))
    others = table.held_tensors(table.placements.keys() - table.required)
    return {tensor.untyped_storage().data_ptr() for tensor in (*indices, *others)}


class HostCopy:
    """A copy of the weights. Between `free` and `restore`, nothing may touch the originals.

    If it `discards`, what every whole update brings is not copied, and comes back as zeros.
    """

    def __init__(
        self, table: WeightTable, note_progress: Callable[[], None], discards: bool = False
    ) -> None:
        self._note_progress = note_progress
        self._copies = []
        self._discarded = []
        kept = _irreplaceable(table) if discards else None
        for storage in table.storages():
            if kept is None or storage.data_ptr() in kept:
                copy = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
                self._copies.append((storage, copy))
                note_progress()
            else:
                self._discarded.append((storage, storage.nbytes()))

    def free(self) -> None:
        for storage, _ in (*self._copies, *self._discarded):
            storage.resize_(0)

    def restore(self) -> None:
        for storage, copy in self._copies:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
            self._note_progress()
        for storage, size in self._discarded:
            storage.resize_(size)
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
            self._note_progress()
