"""The trainers' groups that this engine's ranks have joined, and what arrives through them."""

import torch
from torch import Tensor

from ...distributed.parallel import Parallel
from ...distributed.weight_group import Membership, WeightGroup
from ...errors import RequestError
from ..calls import JoinGroup


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]  # torch appends a C++ stack


class WeightGroups:
    def __init__(self, parallel: Parallel, device: torch.device) -> None:
        self._parallel = parallel
        self._device = device
        self._groups: dict[str, WeightGroup] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._groups

    def join(self, asked: JoinGroup) -> None:
        """Join as consecutive ranks from `rank_offset`. A group of the same name is replaced."""
        world = self._parallel.world
        if asked.rank_offset + world.size > asked.world_size:
            raise RequestError(
                f"world_size {asked.world_size} has no room for this engine's {world.size} ranks "
                f"from rank_offset {asked.rank_offset}"
            )
        if asked.backend == "nccl" and self._device.type != "cuda":
            raise RequestError("backend nccl needs an engine on a GPU; use gloo")
        host = asked.master_address
        port = asked.master_port
        rank = asked.rank_offset + world.rank
        member = Membership(asked.group_name, asked.backend, rank, asked.world_size)
        with self._parallel.unanimous(), self._parallel.excused():
            try:
                group = WeightGroup.join(host, port, member, self._device)
            except (OSError, RuntimeError, UnicodeError) as error:
                raise RequestError(
                    f"the group at {host}:{port} cannot be joined: {_cause(error)}"
                ) from None
        if member.group_name in self._groups:
            self.leave(member.group_name)
        self._groups[member.group_name] = group

    def _find(self, name: str) -> WeightGroup:
        if name not in self._groups:
            raise RequestError(f"there is no group {name!r}; call init_weights_update_group first")
        return self._groups[name]

    def leave(self, name: str) -> None:
        self._find(name).close()
        del self._groups[name]

    def close(self) -> None:
        for name in list(self._groups):
            self.leave(name)

    def receive(self, name: str, dtypes: list[str], shapes: list[list[int]]) -> list[Tensor]:
        """Receive the trainer's broadcasts. Every rank gets whole tensors."""
        group = self._find(name)
        try:
            # In two parts, so that no rank waits for one that could not allocate.
            with self._parallel.unanimous():
                tensors = _buffers(dtypes, shapes, group.device)
            with self._parallel.unanimous(), self._parallel.excused():
                _fill(group, tensors)
        except RequestError as error:
            self.leave(name)  # nobody knows which broadcast would come next
            raise RequestError(
                f"{error}; no weight has changed, and the group {name!r} must be made again"
            ) from None
        return tensors


def _buffers(dtypes: list[str], shapes: list[list[int]], device: torch.device) -> list[Tensor]:
    try:
        return [
            torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            for dtype, shape in zip(dtypes, shapes, strict=True)
        ]
    except RuntimeError:
        raise RequestError("too little memory is free for so large a bucket") from None


def _fill(group: WeightGroup, tensors: list[Tensor]) -> None:
    try:
        group.broadcast(tensors)
    except RuntimeError as error:
        raise RequestError(f"the tensors did not arrive: {_cause(error)}") from None
