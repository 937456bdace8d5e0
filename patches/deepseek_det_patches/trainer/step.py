"""The trainer's `Step`: one layer's keys go into a KV pool of their own,
and the server's backend reads them.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det.attention.sparse import SparsePlan
from deepseek_det.cache.pool import LayerCache, paged_operands
from deepseek_det.distributed.parallel import Parallel
from deepseek_det.layers.cache_spec import INDEX_KEYS, INDEX_ROTARY_KEYS, CacheSpec
from deepseek_det.layers.indexer import IndexCache
from deepseek_det.layers.ops import pick_ops
from deepseek_det.layers.step import AttnForwardMethod, WantedRows
from deepseek_det_kernels.cpu.rope import rotate
from deepseek_det_kernels.formats import IndexOperands, Rotary

from .backward.attention import attention_gradients
from .backward.gradients import backward_pass, check_no_past, rms_norm_gradients
from .backward.ops import trainer_ops
from .backward.sparse import AttendSparse
from .packed_batch import PackedBatch


class _Store(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        packed: PackedBatch,
        cache: LayerCache,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        v_norm: Tensor | None,
        eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(None if v_norm is None else v, v_norm)
        ctx.packed = packed
        ctx.eps = eps
        keys = cache.keys
        values = cache.values
        ops = pick_ops(q.device.type, True)
        rotary = packed.numerics.rotary
        rotated = ops.rope_and_cache(
            q, k, v, rotary, packed.positions, packed.slots, keys, values, v_norm, eps
        )
        return rotated, keys, values

    @staticmethod
    @backward_pass
    def backward(
        ctx: Any, q_grad: Tensor, key_grad: Tensor, value_grad: Tensor
    ) -> tuple[Tensor | None, ...]:
        v, v_norm = ctx.saved_tensors
        rotary = ctx.packed.numerics.rotary
        cos, sin = rotary.table[ctx.packed.positions].chunk(2, 1)
        back = Rotary(torch.cat([cos, -sin], 1), rotary.interleaved)
        rows = ctx.packed.slots - 1
        v_grad = value_grad[1:]
        norm_grad = None
        if v_norm is not None:
            v_grad, norm_grad = rms_norm_gradients(v_grad, v, v_norm, ctx.eps)
        return (
            None,
            None,
            rotate(q_grad, back, rows),
            rotate(key_grad[1:], back, rows),
            v_grad,
            norm_grad,
            None,
        )


class _Attend(torch.autograd.Function):
    """Only MLA has a `q_rot`, and it takes its gradients from `backward/latent.py` instead."""

    @staticmethod
    def forward(
        ctx: Any,
        packed: PackedBatch,
        q: Tensor,
        q_rot: Tensor | None,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
        scale: float,
        window: int,
    ) -> Tensor:
        out = packed.attention.attend(paged_operands(q, q_rot, keys, values, sinks, scale, window))
        ctx.save_for_backward(out, q, q_rot, keys, values, sinks)
        ctx.packed = packed
        ctx.scale = scale
        ctx.window = window
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_no_past(ctx.packed.past)
        out, q, q_rot, keys, values, sinks = ctx.saved_tensors
        operands = paged_operands(q, q_rot, keys, values, sinks, ctx.scale, ctx.window)
        found = attention_gradients(grad, out, operands, ctx.packed.sequences)
        return None, found.q, None, found.k, found.v, found.sinks, None, None


class TrainerStep:
    """Serves one layer, once. `past` is a transformers DynamicCache, or None."""

    method = AttnForwardMethod.MLA
    parallel = Parallel()
    wanted: WantedRows | None = None
    token_ids: Tensor  # only hash routing reads them, which no patched family has

    def __init__(self, packed: PackedBatch, spec: CacheSpec, layer: int, past: Any) -> None:
        self.ops = trainer_ops(packed.numerics.device.type)
        self.packed = packed
        self.spec = spec
        self.layer = layer
        self.past = past
        self.cache = LayerCache(spec, len(packed.slots), packed.numerics.device)

    def store(
        self, q: Tensor, k: Tensor, v: Tensor, v_norm: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        q, self.keys, self.values = _Store.apply(self.packed, self.cache, q, k, v, v_norm, eps)
        if self.past is not None:
            self._join_cache()
        return q

    def index_cache(self) -> IndexCache:
        packed = self.packed
        ops = pick_ops(packed.numerics.device.type, True)
        rotary = packed.numerics.rotary
        return IndexCache(ops, self.cache.buffers, rotary, packed.positions, packed.slots)

    def _index_keys(self) -> list[Tensor]:
        """Their rotary part and the rest, or nothing if attention is dense."""
        buffers = self.cache.buffers
        return [buffers[name] for name in (INDEX_ROTARY_KEYS, INDEX_KEYS) if name in buffers]

    @torch.no_grad()
    def _join_cache(self) -> None:
        """Index keys travel behind the keys, since transformers' place for them varies."""
        packed = self.packed
        all_keys = torch.cat([self.keys, *self._index_keys()], 2)
        new = (packed.unpack(x[1:]).transpose(1, 2) for x in (all_keys, self.values))
        joined = self.past.update(*new, self.layer)  # [batch, kv_heads, columns, dim]
        if not packed.past:
            return
        # Columns that have left a sliding window.
        dropped = packed.past + packed.shape[1] - joined[0].shape[2]
        if dropped and packed.has_gaps:
            raise ValueError("a sliding-window cache needs its padding on the left")
        self.cache = LayerCache(self.spec, len(packed.key_rows), self.keys.device)
        self.keys = self.cache.keys
        self.values = self.cache.values
        key_parts = [self.keys, *self._index_keys()]
        wholes = [*joined[0].split([part.shape[2] for part in key_parts], 3), joined[1]]
        for target, whole in zip([*key_parts, self.values], wholes, strict=True):
            whole = F.pad(whole, (0, 0, dropped, 0)) if dropped else whole
            target[1:] = whole[packed.key_rows, :, packed.key_columns]

    def attend(
        self,
        q: Tensor,
        scale: float,
        q_rot: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return _Attend.apply(
            self.packed, q, q_rot, self.keys, self.values, sinks, scale, self.spec.window
        )

    @property
    def chosen(self) -> Tensor:
        return cast(SparsePlan, self.packed.attention).chosen

    def attend_sparse(
        self, q: Tensor, scale: float, q_rot: Tensor, index: IndexOperands | None
    ) -> Tensor:
        if index is not None:
            rotary_keys, keys = self._index_keys()  # by now with those of the past
            index = index._replace(k=keys, k_rot=rotary_keys)
        operands = scale, q, q_rot, self.keys, self.values
        return AttendSparse.apply(self.packed, self.layer, index, *operands)

    def latents(self) -> Tensor:
        raise NotImplementedError("a trainer's attention is pinned to MLA")

    def attend_expanded(
        self, q: Tensor, q_rot: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> Tensor:
        raise NotImplementedError("a trainer's attention is pinned to MLA")

    def note_experts(self, ids: Tensor) -> None:
        pass
