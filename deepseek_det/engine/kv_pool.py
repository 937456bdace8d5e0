"""The KV cache's memory, and the forward pass's view of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepseek_det_kernels.formats import Operands, Rotary

from ..attention.backend import TABLE_ALIGNMENT, Attend
from ..layers.ops import Ops
from ..layers.step import AttnForwardMethod
from ..models.config import AttentionConfig


def slot_width(shape: AttentionConfig) -> int:
    return shape.kv_heads * (shape.value_dim + shape.key_dim)


class KvPool:
    """A page is one token. Slot 0 and table row 0 belong to padding."""

    def __init__(
        self, shape: AttentionConfig, layers: int, slots: int, sequences: int, positions: int, dtype: torch.dtype,
        device: torch.device, noted_experts: int = 0,
    ) -> None:  # fmt: skip
        memory = torch.empty(layers, slots + 1, slot_width(shape), dtype=dtype, device=device)
        memory[:, 0] = 0
        values, keys = memory.split([shape.kv_heads * shape.value_dim, shape.kv_heads * shape.key_dim], 2)
        self.values = values.unflatten(2, (shape.kv_heads, -1)).unbind()  # per layer, [slots, kv_heads, dim]
        self.keys = keys.unflatten(2, (shape.kv_heads, -1)).unbind()
        width = -(-positions // TABLE_ALIGNMENT) * TABLE_ALIGNMENT
        self.table = torch.zeros(sequences + 1, width, dtype=torch.int32, device=device)
        # Kept by slot, so that a cached prefix still knows its experts.
        self.experts = torch.zeros(slots + 1, layers, noted_experts, dtype=torch.int16, device=device)


@dataclass(frozen=True)
class PagedStep:
    """The server's `Step`."""

    ops: Ops
    pool: KvPool
    rotary: Rotary
    positions: Tensor
    slots: Tensor
    planned: Attend
    key_slots: Tensor | None = None  # for the MHA form: every slot of every sequence

    @property
    def method(self) -> AttnForwardMethod:
        return AttnForwardMethod.MLA if self.key_slots is None else AttnForwardMethod.MHA

    def store(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, v_norm: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        keys, values = self.pool.keys[layer], self.pool.values[layer]
        return self.ops.rope_and_cache(q, k, v, self.rotary, self.positions, self.slots, keys, values, v_norm, eps)

    def attend(
        self, layer: int, q: Tensor, scale: float, q_rot: Tensor | None = None, window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        keys, values = self.pool.keys[layer], self.pool.values[layer]
        if q_rot is None:
            return self.planned(Operands(q, keys, values, scale, window=window, sinks=sinks))
        return self.planned(Operands(q, values, values, scale, q_rot, keys))

    def latents(self, layer: int) -> Tensor:
        return self.pool.values[layer][self.key_slots, 0]

    def attend_expanded(self, layer: int, q: Tensor, q_rot: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return self.planned(Operands(q, k, v, scale, q_rot, self.pool.keys[layer][self.key_slots]))

    def note_experts(self, layer: int, ids: Tensor) -> None:
        if self.pool.experts.shape[2]:
            self.pool.experts[self.slots, layer] = ids.short()
