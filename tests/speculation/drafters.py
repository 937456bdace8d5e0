"""Drafters and draft lengths that a test chooses."""

from types import SimpleNamespace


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
        counts = propose(runner, rows, room)
        for row, count in zip(rows, counts, strict=True):
            request = table.sequences[row].request
            tokens = table.tokens[row, len(request.prompt) :]
            length = table.length[row] - len(request.prompt)
            see(request, tokens[:length].tolist(), tokens[length : length + count])
        return counts

    drafter.propose = watched


def script_drafts(core, draw, answers, vocab_size):
    """Perfect drafts, useless ones, erratic ones, or the drafter's own. `answers` are by id."""
    lengths = [0, 1, *[core.args.most_drafts] * 4]
    set_lengths(core, lambda: draw.choice(lengths))
    accuracy = draw.choice([1.0, 0.0, 0.7, 0.7, None])
    if accuracy is None:
        return
    if core.args.speculative_algorithm == "NGRAM":
        core.pipeline.speculator.drafter.propose = lambda runner, rows, room: (
            room - [draw.random() < 0.2 for _ in room]
        )

    def overwrite(request, output, drafts):
        coming = answers[request.id][len(output) :] + [2] * len(drafts)
        for index, token in enumerate(coming[: len(drafts)]):
            drafts[index] = (token + (draw.random() >= accuracy)) % vocab_size

    watch_drafts(core, overwrite)
