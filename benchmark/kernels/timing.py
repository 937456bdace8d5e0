"""Time small GPU calls as the server runs them:
back to back in a CUDA graph, on data that is not in L2.
"""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

# Kept for its memory pool, which spares the next one every allocation.
_last_graph: list[torch.cuda.CUDAGraph] = []
_stream = functools.cache(torch.cuda.Stream)


def microseconds(calls: Sequence[Callable[[], object]], repeats: int = 3) -> float:
    """The median time of one call. `calls` should do the same work on different tensors."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    stream = _stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin(*(last.pool() for last in _last_graph))
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in zip(events, events[1:], strict=False)]
    _last_graph[:] = [graph]
    return statistics.median(times) * 1000 / len(calls)


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cold_copies(*shape: int) -> list[torch.Tensor]:
    """Enough random tensors that each has left L2 before it is read again, if 32 can do that."""
    return [random(*shape) for _ in range(min(max(2**26 // torch.Size(shape).numel(), 2), 32))]
