"""Draws DSpark's guesses one after another, as each moves the logits of the next.

For a few requests the whole chain is one CUDA graph, as the host would otherwise hold it up.
"""

from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.formats import IN_FLIGHT, History, StepTokens
from deepseek_det_kernels.transfer import GraphUploader, Uploader

from ..config.model_config import DsparkConfig
from ..layers.dspark import DsparkDecoder
from ..models.model import Model
from ..sampling.sites import SampleSites
from .draw_graphs import WORDS_PER_SITE, padding_sites, plain_columns, plain_draw
from .graphs import Graphs, rounded_up

GRAPH_SIZES = [1, 2, 4, 8, 16, 32]  # requests


class BlockDraws:
    def __init__(self, model: Model, history: History) -> None:
        self._model = model
        self._history = history
        self._block = cast(DsparkConfig, model.config.dspark).block_size
        rows = GRAPH_SIZES[-1] * self._block
        self._uploader = GraphUploader(model.device, 2 * rows * WORDS_PER_SITE)
        shape = rows, model.decoder.output_width
        self._hidden = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def _upload(
        self, sites: SampleSites, slots: np.ndarray, size: int, upload: Uploader
    ) -> list[Tensor]:
        """The token before each guess, as `StepTokens`, and then the draws' columns.

        Each depth has `size` rows. The spare ones repeat the last, in padding's table row.
        """
        count = sites.size // self._block
        is_real = np.tile(np.arange(size) < count, self._block)
        order = (
            np.arange(self._block)[:, None] + np.minimum(np.arange(size), count - 1) * self._block
        )
        sites = sites.take(order.ravel())
        sites.table_rows[~is_real] = 0
        ids = np.full(sites.size, IN_FLIGHT)
        before = ids, sites.positions - 1, slots[order.ravel()] * is_real, sites.table_rows
        return upload(*before, *plain_columns(self._model, self._history, sites))

    def _run(self, uploaded: list[Tensor], hidden: Tensor, out: Tensor) -> None:
        """Fill `out` [2, requests, block size] with the token ids and the confidences."""
        model = self._model
        decoder = cast(DsparkDecoder, model.decoder)
        logits = model.logits(hidden).unflatten(0, (-1, self._block))
        depths = zip(*(column.chunk(self._block) for column in uploaded), strict=True)
        draws = []
        for depth, (ids, positions, slots, table_rows, *columns) in enumerate(depths):
            model.ops.enter_tokens(StepTokens(ids, positions, slots, table_rows), self._history)
            biased = decoder.markov_bias(model.ops, model.parallel, ids).add_(logits[:, depth])
            draws.append(plain_draw(model, self._history, biased, columns))
        before = uploaded[0].view(self._block, -1).T.flatten()
        out[0] = torch.stack(draws, 1).clamp_(min=0)
        out[1] = decoder.confidences(model.ops, hidden, before).view(-1, self._block)

    def _results(self, size: int) -> Tensor:
        return self._hidden.new_zeros(2, size, self._block, dtype=torch.float64)

    def capture(self, graphs: Graphs) -> None:
        if self._model.device.type != "cuda":
            return
        for size in reversed(GRAPH_SIZES):
            sites = padding_sites(size * self._block)
            sites = sites._replace(positions=sites.positions + 1)
            upload = self._uploader.rewound()
            uploaded = self._upload(sites, np.zeros(sites.size, int), size, upload)
            out = self._results(size)
            run = partial(self._run, uploaded, self._hidden[: sites.size], out)
            self._graphs[size] = graphs.capture_whole(run), out

    def draw(self, sites: SampleSites, slots: np.ndarray, hidden: Tensor) -> Tensor:
        """Return [2, requests, block size]: the guesses' token ids, and their confidences.

        The sites, the slots and the hidden states are those of the blocks' tokens, in order.
        """
        count = sites.size // self._block
        device = self._model.device
        size = rounded_up(GRAPH_SIZES, count)
        if size is not None and size in self._graphs:
            graph, out = self._graphs[size]
            self._upload(sites, slots, size, self._uploader.rewound())
            self._hidden[: len(hidden)] = hidden
            graph.replay()
        else:
            out = self._results(count)
            self._run(self._upload(sites, slots, count, Uploader(device)), hidden, out)
        return out[:, :count]
