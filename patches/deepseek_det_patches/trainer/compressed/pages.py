"""Lays a batch's sequences out in pages, as compressed attention reads them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det.attention.backend import table_width
from deepseek_det.attention.places import token_places
from deepseek_det_kernels.attention.plan import Spans, offsets
from deepseek_det_kernels.compressed_format import SHORT_RUN, Places
from deepseek_det_kernels.transfer import Uploader


class Pages(NamedTuple):
    """Each sequence starts a page, and every page has the window page of its own number."""

    total: int
    places: Places
    slots: Tensor  # of each token
    positions: np.ndarray  # of each token, on the host


def lay_out(spans: Spans, page: int, device: torch.device) -> Pages:
    """The spans are whole sequences."""
    spans = spans._replace(table_rows=1 + np.arange(len(spans.counts)))  # row 0 is padding's
    first_pages = offsets(-(-spans.counts // page))
    each = spans.each()
    slots = 1 + first_pages[each.table_rows - 1] * page + each.positions
    own = 1 + (slots - 1) // page
    longest = int(spans.counts.max())
    tokens, slots_there = Uploader(device)(
        token_places(spans, np.stack([own, own - 1], 1), page), slots
    )
    table = tokens.new_zeros(len(first_pages), table_width(longest))
    table[tuple(Uploader(device)(each.table_rows, each.positions))] = slots_there
    places = Places(tokens, table, longest, has_long_run=longest > SHORT_RUN)
    return Pages(int(first_pages[-1]), places, slots_there, each.positions)
