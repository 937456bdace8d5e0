"""Tells the kernels of compressed attention where a step's tokens are.

They need no other plan, so a CUDA graph can hold such a model's whole step.
"""

import numpy as np

from deepseek_det_kernels.attention.plan import Spans


def token_places(spans: Spans, window_pages: np.ndarray | None, page_size: int) -> np.ndarray:
    """The rows of `Places.tokens`. `window_pages` is as in `ModelInputs`."""
    each = spans.each()
    if window_pages is None:
        own = (each.positions // page_size + 1) * (each.table_rows > 0)
        window_pages = np.stack([own, np.maximum(own - 1, 0)], 1)
    # Spans that continue one another make one run.
    rows = each.table_rows
    positions = each.positions
    is_edge = np.ones(len(rows) + 1, bool)
    is_edge[1:-1] = (rows[1:] != rows[:-1]) | (positions[1:] != positions[:-1] + 1)
    (edges,) = is_edge.nonzero()
    counts = edges[1:] - edges[:-1]
    starts = positions[edges[:-1]].repeat(counts)
    return np.array([rows, positions, starts, starts + counts.repeat(counts), *window_pages.T]).T
