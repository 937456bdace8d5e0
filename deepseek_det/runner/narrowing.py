"""Leaves out of the last layers the rows whose output nothing reads.

In any model, only the rows that are sampled need the last layer's output. Where the last layers
have only sliding windows, as in V4.1, the rows that are needed form a cone: each of those layers
needs one window more of them than the layer after it. No bit of a needed row changes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from deepseek_det_kernels.attention.plan import Spans, offsets, unroll

from ..scheduler.batch import ModelInputs


class Narrowing(NamedTuple):
    """From this layer's attention on, only some of the rows that reached it go on."""

    layer: int
    rows: np.ndarray
    inputs: ModelInputs  # of those rows alone


def padding(size: int) -> ModelInputs:
    """Decodes that read and write only what belongs to padding."""
    zeros = np.zeros(size, int)
    spans = Spans(np.arange(size), counts=zeros + 1, positions=zeros, table_rows=zeros)
    return ModelInputs(spans, token_ids=zeros, slots=zeros)


def _some_tokens(inputs: ModelInputs, tokens: np.ndarray) -> ModelInputs:
    each = inputs.spans.each().take(tokens)
    owners, _ = unroll(inputs.spans.counts)
    follows = (np.diff(tokens) == 1) & (np.diff(owners[tokens]) == 0)
    firsts = np.flatnonzero(np.insert(~follows, 0, True))
    counts = np.diff(firsts, append=len(tokens))
    spans = Spans(offsets(counts)[:-1], counts, each.positions[firsts], each.table_rows[firsts])
    pages = None if inputs.window_pages is None else inputs.window_pages[tokens]
    return ModelInputs(spans, inputs.token_ids[tokens], inputs.slots[tokens], window_pages=pages)


def narrowings(inputs: ModelInputs, idle_layers: np.ndarray, layers: int) -> Iterator[Narrowing]:
    """`idle_layers` says, for each token, how many of the last layers' outputs are not needed.

    Once no row is left, one of padding goes on: no kernel takes an empty step, and other ranks may
    need this one in every layer.
    """
    tokens = np.arange(len(idle_layers))
    for idle in np.unique(idle_layers[idle_layers > 0])[::-1].tolist():
        rows = np.flatnonzero(idle_layers[tokens] < idle)
        tokens = tokens[rows]
        if len(rows):
            yield Narrowing(layers - idle, rows, _some_tokens(inputs, tokens))
        else:
            yield Narrowing(layers - idle, np.zeros(1, int), padding(1))
