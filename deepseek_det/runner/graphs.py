"""CUDA graphs, all captured before the server is ready.

A whole graph serves decodes, and short prompts as so many decodes. Any other step of moderate size
runs piecewise: a graph from each attention to the next, with attention launched between them.
"""

import bisect
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.compressed_format import SHORT_RUN
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.transfer import GraphUploader

from ..attention.backend import (
    AttentionPlan,
    Backend,
    GraphShape,
    attend_into,
    output_of,
    padded_decodes,
)
from ..config.server_args import ResolvedArgs
from ..layers.step import AttnForwardMethod
from ..models.model import Model
from .forward_batch import PIECEWISE, ForwardBatch, GraphKey

INPUT_WORDS = 2**21
CAPTURE_BYTES = 3 * 2**30
MOST_REREAD = 2**18  # keys that a step's prompts may read as decodes, beyond what a prefill would
WHOLE_SIZES = (*range(1, 8), 8, 12, *range(16, 64, 8), *range(64, 256, 16), *range(256, 4096, 32))
PIECEWISE_SIZES = (
    *range(16, 128, 16),
    *range(128, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 4097, 256),
)
# Tokens times a rank's hidden columns, from which a layer takes the GPU longer than the host.
PIECEWISE_ELEMENTS = 2**23

RunModel = Callable[[ForwardBatch, Tensor], Tensor]


class _Piece(NamedTuple):
    graph: torch.cuda.CUDAGraph
    attention: Operands | None  # what follows it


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


def _unowned(x: Tensor) -> Tensor:
    """A tensor over the same memory that does not own it, so that later layers may reuse it."""
    storage = x.untyped_storage()
    interface = {
        "shape": (storage.nbytes(),),
        "typestr": "|u1",
        "data": (storage.data_ptr(), False),
        "version": 2,
    }
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=x.device)
    return memory.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def _with_queries(operands: Operands, change: Callable[[Tensor], Tensor]) -> Operands:
    """Change each tensor that has a row for every token."""

    def changed(record: Any, *names: str) -> Any:
        found = {name: getattr(record, name) for name in names}
        return record._replace(**{name: change(x) for name, x in found.items() if x is not None})

    if operands.indexed:
        operands = operands._replace(indexed=changed(operands.indexed, "q", "q_rot", "weights"))
    return changed(operands, "q", "q_rot", "out")


class _Capture:
    """Records a graph. Used as a batch's attention plan, it cuts the graph at each call."""

    def __init__(self, memory: torch.cuda._POOL_HANDLE) -> None:
        self.pieces: list[_Piece] = []
        self._memory = memory

    def begin(self) -> None:
        # Not torch.cuda.graph, which would stop to collect garbage and empty the allocator's cache.
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._memory, capture_error_mode="thread_local")

    def end(self) -> None:
        self._graph.capture_end()
        self.pieces.append(_Piece(self._graph, None))

    def attend(self, operands: Operands) -> Tensor:
        out = output_of(operands)
        self.end()
        try:
            kept = _with_queries(operands._replace(out=out), _unowned)
            self.pieces[-1] = _Piece(self._graph, kept)
        finally:
            self.begin()
        return out


def _up_to(sizes: Sequence[int], largest: int) -> list[int]:
    return [size for size in sizes if size < largest] + [largest]


def rounded_up(sizes: list[int], tokens: int) -> int | None:
    index = bisect.bisect_left(sizes, tokens)
    return sizes[index] if index < len(sizes) else None


class Graphs:
    def __init__(self, model: Model, args: ResolvedArgs) -> None:
        hidden = model.config.hidden_size
        rows = args.max_running_requests * (1 + args.most_drafts)
        self.whole_sizes = _up_to(WHOLE_SIZES, min(rows, args.cuda_graph_max_bs))
        largest = min(PIECEWISE_ELEMENTS * model.parallel.shard.size // hidden, PIECEWISE_SIZES[-1])
        if args.chunked_prefill_size > 0:
            largest = min(largest, args.chunked_prefill_size + rows)
        self.piecewise_sizes = _up_to(PIECEWISE_SIZES, largest)
        if model.dispatches:  # a graph sends room for every pick, which pays only for decodes
            self.piecewise_sizes = self.whole_sizes
        most_tokens = max(self.piecewise_sizes[-1], self.whole_sizes[-1])
        self.uploader = GraphUploader(model.device, INPUT_WORDS)  # for all that a graph reads
        # An MTP layer's graphs start by reading their other input from here.
        shape = most_tokens, model.decoder.output_width
        self._output = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self._pieces: dict[GraphKey | None, list[_Piece]] = {}
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(model.device)

    def keys(self, backend: Backend | None) -> list[GraphKey]:
        """Every graph, largest first, so that the others reuse its memory."""
        keys = [GraphKey(size, PIECEWISE) for size in reversed(self.piecewise_sizes)]
        for size in reversed(self.whole_sizes):
            shapes = backend.graph_shapes(size) if backend else [GraphShape()]
            keys += [GraphKey(size, shape) for shape in reversed(shapes)]
        return keys

    def _whole_shape(self, spans: Spans, size: int, backend: Backend | None) -> GraphShape | None:
        if backend is None:
            return GraphShape() if spans.counts.max() <= SHORT_RUN else None
        if ((spans.counts - 1) * spans.stops).sum() > MOST_REREAD:
            return None
        return backend.graph_shape(padded_decodes(spans, size))

    def choose(self, spans: Spans, backend: Backend | None) -> GraphKey | None:
        """A whole graph if one was captured for the step, or else a piecewise one, or none."""
        tokens = int(spans.counts.sum())
        size = rounded_up(self.whole_sizes, tokens)
        shape = size and self._whole_shape(spans, size, backend)
        if size and shape and GraphKey(size, shape) in self._pieces:
            return GraphKey(size, shape)
        size = rounded_up(self.piecewise_sizes, tokens)
        if not size or (backend and backend.method(spans) is AttnForwardMethod.MHA):
            return None
        key = GraphKey(size, PIECEWISE)
        return key if key in self._pieces else None

    def replay(self, batch: ForwardBatch, previous: Tensor | None) -> Tensor:
        """The hidden states, valid until the next replay."""
        real = slice(batch.size)
        if previous is not None:
            self._output[real] = previous
        for graph, operands in self._pieces[batch.graph_key]:
            graph.replay()
            if operands is not None:
                plan = cast(AttentionPlan, batch.attention)
                attend_into(plan, _with_queries(operands, itemgetter(real)))
        return self._output[real]

    @contextmanager
    def _capturing(self, capture: _Capture) -> Iterator[None]:
        torch.cuda.current_stream().synchronize()
        free, _ = torch.cuda.mem_get_info()
        if free < CAPTURE_BYTES:  # a capture cannot take back what the allocator caches
            torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream), _collector_paused():
            capture.begin()
            try:
                yield
            finally:
                capture.end()
        self._stream.synchronize()

    def capture(self, batch: ForwardBatch, run_model: RunModel) -> None:
        """Record `run_model` for the steps that have this batch's key. It does not run."""
        capture = _Capture(self._memory)
        if batch.graph_key and batch.graph_key.shape == PIECEWISE:
            batch = replace(batch, attention=capture)
        hidden = self._output[: len(batch.tokens.ids)]
        with self._capturing(capture):
            hidden.copy_(run_model(batch, hidden))
        self._pieces[batch.graph_key] = capture.pieces

    def capture_whole(self, run: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Capture other work in the graphs' working memory, which any replay may overwrite."""
        run()  # nothing may compile during a capture
        capture = _Capture(self._memory)
        with self._capturing(capture):
            run()
        return capture.pieces[0].graph
