"""CUDA graphs of decodes and short prompts, captured when a shape of step is first seen."""

import bisect
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from deepseek_det_kernels.attention_plan import Spans

from .transfer import Uploader

INPUT_WORDS = 2**21
CAPTURE_BYTES = 3 * 2**30
MOST_REREAD = 2**18  # keys that the decodes of a step's prompts may read, beyond what a prefill would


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


class DecodeGraphs:
    def __init__(self, largest: int, hidden_size: int, dtype: torch.dtype, device: torch.device) -> None:
        sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32))
        self.sizes = [size for size in sizes if size < largest] + [largest]
        self._inputs = torch.zeros(INPUT_WORDS, dtype=torch.int32, device=device)
        self._output = torch.empty(largest, hidden_size, dtype=dtype, device=device)
        self._graphs: dict[tuple[tuple[int, ...], ...], torch.cuda.CUDAGraph] = {}
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def padded_size(self, spans: Spans) -> int | None:
        """The graph for this step, if any. A short prompt runs as so many decodes, which is quicker than launching."""
        index = bisect.bisect_left(self.sizes, spans.counts.sum())
        reread = ((spans.counts - 1) * (spans.positions + spans.counts)).sum()
        return self.sizes[index] if index < len(self.sizes) and reread <= MOST_REREAD else None

    def uploader(self) -> Uploader:
        return Uploader(self._inputs.device, self._inputs)

    def run(self, inputs: Uploader, tokens: int, forward: Callable[[], Tensor]) -> Tensor:
        """The result of `forward`, valid until the next run. It must read the step from `inputs`' tensors alone."""
        key, output = tuple(inputs.shapes), self._output[:tokens]
        if key not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            # Not torch.cuda.graph, which would stop to collect garbage and empty the allocator's cache.
            torch.cuda.current_stream().synchronize()
            if torch.cuda.mem_get_info()[0] < CAPTURE_BYTES:  # a capture cannot take back what the allocator caches
                torch.cuda.empty_cache()
            with torch.cuda.stream(self._stream), _collector_paused():
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    output.copy_(forward())
                finally:
                    graph.capture_end()
            self._stream.synchronize()
            self._graphs[key] = graph
        self._graphs[key].replay()
        return output
