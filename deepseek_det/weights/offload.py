"""Moves a table's weights to the host and back. The layers' views stay valid; addresses change."""

import torch
from torch import UntypedStorage

from deepseek_det_kernels.formats import Fp8Weight

from .table import WeightTable


def _storages(table: WeightTable) -> list[UntypedStorage]:
    found: dict[int, UntypedStorage] = {}
    for placements in table.placements.values():
        for _, target in placements:
            parts = (target.values, target.scales) if isinstance(target, Fp8Weight) else (target,)
            found |= {x.untyped_storage().data_ptr(): x.untyped_storage() for x in parts}
    return list(found.values())


class HostCopy:
    """Making one changes nothing. Between `free` and `restore`, nothing may touch the weights."""

    def __init__(self, table: WeightTable) -> None:
        self._copies = [
            (storage, torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage))
            for storage in _storages(table)
        ]

    def free(self) -> None:
        for storage, _ in self._copies:
            storage.resize_(0)

    def restore(self) -> None:
        for storage, copy in self._copies:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
