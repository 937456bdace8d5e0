"""Keeps an MTP layer's keys in a step that drafts nothing, so that later steps can draft.

After a whole graph this is a graph too. It reads the served step's inputs and output in place.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.formats import History, StepTokens
from deepseek_det_kernels.transfer import ALIGNMENT, GraphUploader, Uploader

from ..attention.backend import pad_rows
from ..models.model import Model
from .forward_batch import PIECEWISE, ForwardBatch
from .graphs import Graphs


def _whole_size(batch: ForwardBatch) -> int:
    """The size of the batch's whole graph, or 0 if it has none."""
    key = batch.graph_key
    return key.tokens if key and key.shape != PIECEWISE else 0


class MtpKeys:
    def __init__(
        self,
        model: Model,
        history: History,
        store: Callable[[ForwardBatch, Tensor], None],
        graph_tokens: int,
    ) -> None:
        """The model, the history and `store` are those of the MTP layer's runner."""
        self._model = model
        self._history = history
        self._store = store
        self._uploader = GraphUploader(model.device, graph_tokens + ALIGNMENT)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def _run(self, batch: ForwardBatch, next_ids: Tensor, previous: Tensor) -> None:
        tokens = StepTokens(next_ids, *(column[: len(next_ids)] for column in batch.tokens[1:]))
        self._model.ops.enter_tokens(tokens, self._history)
        self._store(replace(batch, tokens=tokens), previous)

    def capture(self, graphs: Graphs, batch: ForwardBatch, previous: Tensor) -> None:
        """Capture for the size of a served batch of padding, whose output is `previous`."""
        size = _whole_size(batch)
        if size and size not in self._graphs:
            (next_ids,) = self._uploader.rewound()(np.zeros(size, int))
            self._graphs[size] = graphs.capture_whole(partial(self._run, batch, next_ids, previous))

    def store(self, batch: ForwardBatch, next_ids: np.ndarray, previous: Tensor) -> None:
        """Store for the served model's last batch, given the id that follows each token."""
        size = _whole_size(batch)
        if size in self._graphs:
            self._uploader.rewound()(pad_rows(next_ids, size))
            self._graphs[size].replay()
        else:
            (uploaded,) = Uploader(self._model.device)(next_ids)
            self._run(batch, uploaded, previous)
