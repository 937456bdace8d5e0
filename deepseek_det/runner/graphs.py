"""CUDA graphs of decodes and short prompts, one for each graph key."""

import bisect
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.transfer import Uploader

from .forward_batch import ForwardBatch, GraphKey

INPUT_WORDS = 2**21
CAPTURE_BYTES = 3 * 2**30
MOST_REREAD = 2**18  # keys that a step's prompts may read as decodes, beyond what a prefill would

RunModel = Callable[[ForwardBatch], Tensor]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting an old graph in the middle of a capture would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graphs:
    def __init__(
        self, largest: int, hidden_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32))
        self.sizes = [size for size in sizes if size < largest] + [largest]
        self._inputs = torch.zeros(INPUT_WORDS, dtype=torch.int32, device=device)
        self._output = torch.empty(largest, hidden_size, dtype=dtype, device=device)
        self._graphs: dict[GraphKey | None, torch.cuda.CUDAGraph] = {}
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def padded_size(self, spans: Spans) -> int | None:
        """The size of this step's graph, if any. A short prompt runs as so many decodes."""
        index = bisect.bisect_left(self.sizes, spans.counts.sum())
        reread = ((spans.counts - 1) * spans.stops).sum()
        return self.sizes[index] if index < len(self.sizes) and reread <= MOST_REREAD else None

    def uploader(self) -> Uploader:
        """For all that a graphed step reads."""
        return Uploader(self._inputs.device, self._inputs)

    def replay(self, batch: ForwardBatch, run_model: RunModel) -> Tensor:
        """What `run_model(batch)` returns, valid until the next replay. A new key is captured."""
        output = self._output[: len(batch.token_ids)]
        if batch.graph_key not in self._graphs:
            self._graphs[batch.graph_key] = self._capture(batch, run_model, output)
        self._graphs[batch.graph_key].replay()
        return output

    def _capture(
        self, batch: ForwardBatch, run_model: RunModel, output: Tensor
    ) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which would stop to collect garbage and empty the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.current_stream().synchronize()
        free, _ = torch.cuda.mem_get_info()
        if free < CAPTURE_BYTES:  # a capture cannot take back what the allocator caches
            torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream), _collector_paused():
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                output.copy_(run_model(batch))
            finally:
                graph.capture_end()
        self._stream.synchronize()
        return graph
