"""The head and the draw of a few plain sites as one CUDA graph.

Launched one by one, they take the host longer than a lone request's step takes the GPU.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.formats import Filters, History
from deepseek_det_kernels.transfer import GraphUploader, download

from ..models.model import Model
from ..sampling.penalties import needs_adjusting
from ..sampling.sampler import draw_columns, draw_settings, filter_columns
from ..sampling.sites import SETTINGS, Draws, SampleSites
from .graphs import Graphs, rounded_up

MOST_SITES = 128
WORDS_PER_SITE = 16  # of the uploaded columns


def padding_sites(size: int) -> SampleSites:
    zeros = np.zeros(size, int)
    return SampleSites(zeros, zeros, zeros, zeros, zeros, zeros, np.zeros(size, SETTINGS), zeros)


def plain_columns(model: Model, history: History, sites: SampleSites) -> list[np.ndarray]:
    """What `plain_draw` reads of its sites."""
    return [*draw_columns(sites, history), *filter_columns(sites, model.config.vocab_size)]


def plain_draw(model: Model, history: History, logits: Tensor, columns: list[Tensor]) -> Tensor:
    """Draw without the host's help, so with no penalties."""
    ops = model.ops
    cells, *own, top_k, top_p, min_p = columns
    settings = draw_settings(ops, history, own)
    token_ids = ops.draw(logits, settings)
    ops.redraw(logits, settings, Filters(top_k, top_p, min_p), token_ids)
    history.drawn.view(-1)[cells] = token_ids.clamp(min=0)
    return token_ids


class DrawGraphs:
    def __init__(self, model: Model, graphs: Graphs, history: History) -> None:
        self._model = model
        self._history = history
        self._sizes = [size for size in graphs.whole_sizes if size <= MOST_SITES]
        self._uploader = GraphUploader(model.device, MOST_SITES * WORDS_PER_SITE)
        shape = MOST_SITES, model.decoder.output_width
        self._hidden = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self._token_ids = history.drawn.new_zeros(MOST_SITES)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def _upload(self, sites: SampleSites, size: int) -> list[Tensor]:
        """The spare rows repeat the last site, and leave their draws in table row 0."""
        count = sites.size
        if count < size:
            sites = sites.take(np.minimum(np.arange(size), count - 1))
            sites.table_rows[count:] = 0
        upload = self._uploader.rewound()
        return upload(*plain_columns(self._model, self._history, sites))

    def _run(self, columns: list[Tensor]) -> None:
        size = len(columns[0])
        logits = self._model.logits(self._hidden[:size])
        self._token_ids[:size] = plain_draw(self._model, self._history, logits, columns)

    def capture(self, graphs: Graphs) -> None:
        for size in reversed(self._sizes):
            run = partial(self._run, self._upload(padding_sites(size), size))
            run()  # nothing may compile during a capture
            self._graphs[size] = graphs.capture_whole(run)
            self._graphs[size].replay()  # the first replay is slow

    def draw(self, sites: SampleSites, hidden: Tensor) -> Draws | None:
        """Returns None if the sites need more than a plain draw."""
        count = sites.size
        size = rounded_up(self._sizes, count)
        if not count or size not in self._graphs:
            return None
        if np.count_nonzero(sites.settings["return_logprob"] | needs_adjusting(sites)):
            return None
        self._upload(sites, size)
        self._hidden[:count] = hidden
        self._graphs[size].replay()
        return Draws(sites, download(self._token_ids[:count]))
