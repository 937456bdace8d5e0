"""The head and the draw of a few plain sites as one CUDA graph.

Launched one by one, they take the host longer than a lone request's step takes the GPU.
"""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.formats import Filters, History, Penalties
from deepseek_det_kernels.transfer import GraphUploader

from ..models.model import Model
from ..sampling.logprobs import logprobs_at
from ..sampling.penalties import is_biased, penalty_columns
from ..sampling.sampler import (
    draw_columns,
    draw_settings,
    filter_columns,
    keep_draws,
    logprob_columns,
    own_ids,
)
from ..sampling.sites import SETTINGS, SampleSites
from .graphs import Graphs, rounded_up

MOST_SITES = 128
WORDS_PER_SITE = 24  # of the uploaded columns


class _Kind(NamedTuple):
    size: int
    is_filtered: bool
    is_penalized: bool
    has_logprobs: bool


def padding_sites(size: int) -> SampleSites:
    zeros = np.zeros(size, int)
    return SampleSites(zeros, zeros, zeros, zeros, zeros, zeros, np.zeros(size, SETTINGS), zeros)


def plain_columns(
    model: Model, history: History, sites: SampleSites, is_filtered: bool = True
) -> list[np.ndarray]:
    """What `plain_draw` reads of its sites."""
    filters = filter_columns(sites, model.config.vocab_size) if is_filtered else []
    return [*draw_columns(sites, history), *filters]


def plain_draw(model: Model, history: History, logits: Tensor, columns: list[Tensor]) -> Tensor:
    """Draw without the host's help, so with no bias and no grammar."""
    ops = model.ops
    settings, cells, filters = draw_settings(ops, history, columns)
    token_ids = ops.draw(logits, settings)
    if filters:
        ops.redraw(logits, settings, Filters(*filters), token_ids)
    keep_draws(history, cells, token_ids)
    return token_ids


def _wants_other_logprobs(settings: np.ndarray) -> bool:
    """Whether a site wants those of other tokens, or its own as they were before its penalties."""
    wants_plain = settings["is_penalized"] & (settings["logprob_temperature"] > 0)
    return bool((wants_plain | settings["top_logprobs"] | settings["chosen_token_ids"]).any())


class DrawGraphs:
    def __init__(self, model: Model, graphs: Graphs, history: History) -> None:
        self._model = model
        self._history = history
        self._sizes = [size for size in graphs.whole_sizes if size <= MOST_SITES]
        self._uploader = GraphUploader(model.device, MOST_SITES * WORDS_PER_SITE)
        shape = MOST_SITES, model.decoder.output_width
        self._hidden = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self._graphs: dict[_Kind, torch.cuda.CUDAGraph] = {}
        self._results: dict[_Kind, list[Tensor]] = {}

    def _upload(self, sites: SampleSites, kind: _Kind) -> list[Tensor]:
        """The spare rows repeat the last site, and leave their draws in table row 0."""
        count = sites.size
        if count < kind.size:
            sites = sites.take(np.minimum(np.arange(kind.size), count - 1))
            sites.table_rows[count:] = 0
        columns = plain_columns(self._model, self._history, sites, kind.is_filtered)
        if kind.has_logprobs:
            columns += logprob_columns(sites)
        if kind.is_penalized:
            columns += penalty_columns(sites)
        return self._uploader.rewound()(*columns)

    def _run(self, kind: _Kind, columns: list[Tensor]) -> None:
        model = self._model
        logits = model.logits(self._hidden[: kind.size])
        if kind.is_penalized:
            first = len(columns) - len(Penalties._fields)
            model.ops.penalize(logits, Penalties(*columns[first:]), self._history)
            columns = columns[:first]
        if not kind.has_logprobs:
            self._results[kind] = [plain_draw(model, self._history, logits, columns)]
            return
        *drawing, scales, prompt_ids = columns
        token_ids = plain_draw(model, self._history, logits, drawing)
        ids = own_ids(token_ids, prompt_ids)
        self._results[kind] = [token_ids, ids, logprobs_at(model.ops, logits, scales, ids)]

    def capture(self, graphs: Graphs) -> None:
        either = (False, True)
        if_served = (False,) if self._model.decoder.is_drafter else either
        for values in itertools.product(reversed(self._sizes), either, if_served, if_served):
            kind = _Kind(*values)
            run = partial(self._run, kind, self._upload(padding_sites(kind.size), kind))
            self._graphs[kind] = graphs.capture_whole(run)
            self._graphs[kind].replay()  # the first replay is slow

    def draw(self, sites: SampleSites, hidden: Tensor) -> list[Tensor] | None:
        """Return the arrays of `Draws` with spare rows, which are valid until any graph's replay.

        Returns None if the sites need a bias, or more log-probs than those of their own draws.
        """
        settings = sites.settings
        flags = ("is_filtered", "is_penalized", "return_logprob")
        size = rounded_up(self._sizes, sites.size) or 0
        kind = _Kind(size, *(bool(np.count_nonzero(settings[flag])) for flag in flags))
        if not sites.size or kind not in self._graphs or np.count_nonzero(is_biased(sites)):
            return None
        if kind.has_logprobs and _wants_other_logprobs(settings):
            return None
        self._upload(sites, kind)
        self._hidden[: sites.size] = hidden
        self._graphs[kind].replay()
        return self._results[kind]
