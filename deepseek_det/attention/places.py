"""Tells the kernels of compressed attention where a step's tokens are.

They need no other plan, so a CUDA graph can hold such a model's whole step.
"""

import numpy as np

from deepseek_det_kernels.attention.plan import Spans, offsets


def token_places(spans: Spans, window_pages: np.ndarray | None, page_size: int) -> np.ndarray:
    """The rows of `Places.tokens`. `window_pages` is as in `ModelInputs`."""
    each = spans.each()
    if window_pages is None:
        own = (each.positions // page_size + 1) * (each.table_rows > 0)
        window_pages = np.stack([own, np.maximum(own - 1, 0)], 1)
    # Spans that continue one another make one run.
    breaks = np.flatnonzero((np.diff(each.table_rows) != 0) | (np.diff(each.positions) != 1)) + 1
    counts = np.diff(breaks, prepend=0, append=len(each.tokens))
    starts = each.positions[offsets(counts)[:-1]].repeat(counts)
    runs = each.table_rows, each.positions, starts, starts + counts.repeat(counts)
    return np.column_stack([*runs, window_pages])
