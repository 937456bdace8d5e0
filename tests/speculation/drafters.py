"""Drafters and draft lengths that a test chooses."""

from types import SimpleNamespace

import numpy as np

from deepseek_det.scheduler.batch import Drafts
from deepseek_det_kernels.attention.plan import unroll


def set_lengths(core, choose):
    """In the place of the budget, which follows the clock."""
    core.pipeline.speculator.budget = SimpleNamespace(
        choose=lambda requests: choose(), observe=lambda *_: None
    )


def watch_drafts(core, see):
    """`see(request, output so far, drafts)` may change the drafts in place."""
    drafter = core.pipeline.speculator.drafter
    propose = drafter.propose
    table = drafter.table

    def watched(runner, rows, room):
        drafts = propose(runner, rows, room)
        owners, steps = unroll(drafts.counts)
        token_ids = drafts.token_ids
        if drafts.are_on_device:
            drawn = runner.history.drawn
            cells = rows[owners], (table.length[rows[owners]] + steps) % drawn.shape[1]
            token_ids = drawn[cells].cpu().numpy()
        for row, own in zip(rows, np.split(token_ids, drafts.counts.cumsum()), strict=False):
            request = table.sequences[row].request
            if len(own):
                see(
                    request,
                    table.tokens[row, len(request.prompt) : table.length[row]].tolist(),
                    own,
                )
        if drafts.are_on_device:
            drawn[cells] = drawn.new_tensor(token_ids)
        return drafts

    drafter.propose = watched


def script_drafts(core, draw, answers, vocab_size):
    """Perfect drafts, useless ones, erratic ones, or the drafter's own. `answers` are by id."""
    lengths = [0, 1, *[core.args.most_drafts] * 4]
    set_lengths(core, lambda: draw.choice(lengths))
    accuracy = draw.choice([1.0, 0.0, 0.7, 0.7, None])
    if accuracy is None:
        return
    if core.args.speculative_algorithm == "NGRAM":

        def nearly_all(runner, rows, room):
            counts = (room - [draw.random() < 0.2 for _ in room]).clip(0)
            return Drafts(counts, np.zeros(counts.sum(), int))

        core.pipeline.speculator.drafter.propose = nearly_all

    def overwrite(request, output, drafts):
        coming = answers[request.id][len(output) :] + [2] * len(drafts)
        for index, token in enumerate(coming[: len(drafts)]):
            drafts[index] = (token + (draw.random() >= accuracy)) % vocab_size

    watch_drafts(core, overwrite)
