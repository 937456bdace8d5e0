"""`flashinfer`, for normal mode only: its plan splits a request's keys according to the whole batch."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention_plan import Spans
from deepseek_det_kernels.formats import Operands

from ..errors import StartupError
from .backend import Attend, Backend, Upload, concatenated, offsets

try:
    import flashinfer
except (ImportError, OSError) as error:
    raise StartupError(f"--attention-backend flashinfer: it does not load ({error}); use triton") from error

WORKSPACE_BYTES = 384 * 2**20


def _on_host(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).int().pin_memory()


class FlashInferBackend(Backend):
    @cached_property
    def _workspace(self) -> Tensor:
        return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=self.table.device)

    @cached_property
    def _graph_slots(self) -> Tensor:
        return self.table.new_zeros(self.table.numel())

    @cached_property
    def _wrappers(self) -> dict[int | str, tuple[Any, torch.cuda.Event]]:
        return {}

    def _planned(self, key: int | str, make: Callable[[], Any], *args: Any, **options: Any) -> Any:
        if key not in self._wrappers:
            self._wrappers[key] = make(), torch.cuda.Event()
        wrapper, last_plan = self._wrappers[key]
        last_plan.synchronize()  # a wrapper has one staging buffer, which the step in flight may not have read yet
        wrapper.plan(
            *args, causal=True, sm_scale=self.shape.scale, q_data_type=self.dtype, kv_data_type=self.dtype, **options
        )
        last_plan.record()
        return wrapper

    def _paged_wrapper(self, graph_size: int) -> Any:
        """A graph's wrapper copies each plan into buffers of its own."""
        buffers: tuple[Tensor, ...] = ()
        if graph_size:
            queries, keys, lengths = (self.table.new_zeros(graph_size + extra) for extra in (1, 1, 0))
            buffers = queries, keys, self._graph_slots, lengths
        if self.shape.is_latent:
            return flashinfer.mla.BatchMLAPagedAttentionWrapper(self._workspace, bool(graph_size), *buffers)
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace, "NHD", bool(graph_size), *buffers, backend="fa2"
        )

    def plan(self, spans: Spans, upload: Upload, graphed: bool = False) -> Attend:
        shape, lengths = self.shape, spans.positions + spans.counts
        starts = offsets(lengths)
        rows, firsts, counts = upload(spans.table_rows, starts[:-1], lengths)
        owners = torch.repeat_interleave(counts, output_size=int(starts[-1]))
        slots = self.table[rows[owners], torch.arange(len(owners), device=owners.device) - firsts[owners]]
        layout, size = (_on_host(offsets(spans.counts)), _on_host(starts), slots), len(lengths) * graphed
        if not shape.is_latent:
            sizes = _on_host(np.ones_like(lengths)), shape.heads, shape.kv_heads, shape.key_dim
            paged = self._planned(size, lambda: self._paged_wrapper(size), *layout, *sizes, page_size=1)
            return lambda operands: paged.run(operands.q, (operands.k[:, None], operands.v[:, None]))
        sizes = _on_host(lengths), shape.heads, shape.value_dim, shape.key_dim
        latent = self._planned(size, lambda: self._paged_wrapper(size), *layout, *sizes, page_size=1)
        return lambda operands: latent.run(operands.q, operands.q_rot, operands.v, operands.k_rot)

    def plan_expanded(self, spans: Spans, upload: Upload) -> Attend:
        shape = self.shape
        wrapper = self._planned(
            "expanded", lambda: flashinfer.BatchPrefillWithRaggedKVCacheWrapper(self._workspace, "NHD"),
            _on_host(offsets(spans.counts)), _on_host(offsets(spans.positions + spans.counts)),
            shape.heads, shape.heads, shape.nope_dim + shape.key_dim, shape.expanded_value_dim,
        )  # fmt: skip

        def attend(operands: Operands) -> Tensor:
            return wrapper.run(*concatenated(operands), operands.v.contiguous())

        return attend
