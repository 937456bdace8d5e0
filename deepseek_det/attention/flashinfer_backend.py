"""`flashinfer`, for normal mode only: it splits a request's keys according to the whole batch."""

import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans, offsets
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.transfer import Uploader

from ..config.model_config import AttentionConfig, LatentAttentionConfig
from ..errors import StartupError
from .backend import AttentionPlan, Backend, GraphShape, concatenated

try:
    import flashinfer
except (ImportError, OSError) as error:
    raise StartupError(
        f"--attention-backend flashinfer: it does not load ({error}); use triton"
    ) from error

WORKSPACE_BYTES = 384 * 2**20


class _PagedPlan(NamedTuple):
    wrapper: Any

    def attend(self, operands: Operands) -> Tensor:
        if operands.q_rot is None:
            return self.wrapper.run(operands.q, (operands.k[:, None], operands.v[:, None]))
        return self.wrapper.run(operands.q, operands.q_rot, operands.v, operands.k_rot)


class _ExpandedPlan(NamedTuple):
    wrapper: Any

    def attend(self, operands: Operands) -> Tensor:
        return self.wrapper.run(*concatenated(operands), operands.v.contiguous())


def _on_host(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).int().pin_memory()


class FlashInferBackend(Backend):
    plans_from_table = True

    def __init__(
        self, shape: AttentionConfig, table: Tensor, dtype: torch.dtype, deterministic: bool
    ) -> None:
        super().__init__(shape, table, dtype, deterministic)
        self._workspace = table.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
        self._graph_slots = table.new_zeros(table.numel())
        self._wrappers: dict[Hashable, tuple[Any, torch.cuda.Event]] = {}
        # A wrapper holds one plan, and a step may have two: the last layer's is apart.
        self._turns = itertools.cycle(("first", "second"))

    def _planned(self, key: Hashable, make: Callable[[], Any], *args: Any, **options: Any) -> Any:
        if key not in self._wrappers:
            self._wrappers[key] = make(), torch.cuda.Event()
        wrapper, last_plan = self._wrappers[key]
        # A wrapper has one staging buffer, which the step in flight may not have read yet.
        last_plan.synchronize()
        types = {"q_data_type": self.dtype, "kv_data_type": self.dtype}
        wrapper.plan(*args, causal=True, sm_scale=self.shape.scale, **types, **options)
        last_plan.record()
        return wrapper

    def _paged_wrapper(self, graph_size: int) -> Any:
        """A graph's wrapper copies each plan into buffers of its own."""
        buffers: tuple[Tensor, ...] = ()
        if graph_size:
            queries = self.table.new_zeros(graph_size + 1)
            keys = self.table.new_zeros(graph_size + 1)
            lengths = self.table.new_zeros(graph_size)
            buffers = queries, keys, self._graph_slots, lengths
        graphed = bool(graph_size)
        if self.shape.is_latent:
            return flashinfer.mla.BatchMLAPagedAttentionWrapper(self._workspace, graphed, *buffers)
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace, "NHD", graphed, *buffers, backend="fa2"
        )

    def plan(
        self, spans: Spans, upload: Uploader, graph: GraphShape | None = None
    ) -> AttentionPlan:
        shape = self.shape
        lengths = spans.stops
        starts = offsets(lengths)
        rows, firsts, counts = upload(spans.table_rows, starts[:-1], lengths)
        owners = torch.repeat_interleave(counts, output_size=int(starts[-1]))
        positions = torch.arange(len(owners), device=owners.device) - firsts[owners]
        slots = self.table[rows[owners], positions]
        layout = (_on_host(offsets(spans.counts)), _on_host(starts), slots)
        if isinstance(shape, LatentAttentionConfig):
            sizes = (_on_host(lengths), shape.heads, shape.kv_lora_rank, shape.qk_rope_head_dim)
        else:
            sizes = (_on_host(np.ones_like(lengths)), shape.heads, shape.kv_heads, shape.head_dim)
        graph_size = len(lengths) if graph else 0
        key = graph_size or next(self._turns)
        make = partial(self._paged_wrapper, graph_size)
        return _PagedPlan(self._planned(key, make, *layout, *sizes, page_size=1))

    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        shape = cast(LatentAttentionConfig, self.shape)
        key = ("expanded", next(self._turns))
        make = partial(flashinfer.BatchPrefillWithRaggedKVCacheWrapper, self._workspace, "NHD")
        layout = (_on_host(offsets(spans.counts)), _on_host(offsets(spans.stops)))
        sizes = (shape.heads, shape.heads, shape.qk_head_dim, shape.v_head_dim)
        return _ExpandedPlan(self._planned(key, make, *layout, *sizes))
