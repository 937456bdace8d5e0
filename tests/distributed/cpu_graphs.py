"""CUDA graphs as far as a CPU can mimic them: their padding, their keys and NCCL's rule."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import torch

from deepseek_det.attention.backend import output_of
from deepseek_det.runner import graphs, model_runner
from deepseek_det.runner.forward_batch import PIECEWISE


def _between_pieces(batch):
    """Attention sees only the real tokens, and leaves anything in the other rows."""

    def attend(operands):
        out = output_of(operands).fill_(torch.nan)
        real = graphs._with_queries(operands, lambda x: x[: batch.size])
        out[: batch.size] = batch.attention.attend(real)
        return out

    return replace(batch, attention=SimpleNamespace(attend=attend))


def mimic_graphs(monkeypatch, cluster=None):
    """Returns a count of the replays, by whether they were piecewise."""
    replays = Counter()

    class CpuGraphs(graphs.Graphs):
        def __init__(self, model, args):
            super().__init__(model, args)
            self._model = model

        def capture(self, batch, run_model):
            self._pieces[batch.graph_key] = run_model

        def capture_whole(self, run):
            return SimpleNamespace(replay=run)

        def replay(self, batch, previous):
            key = batch.graph_key
            if self._model.dispatches:
                own = repr((key, self._model.decoder.is_drafter))
                assert set(self._model.parallel.exchange(own)) == {own}
            replays[key.shape == PIECEWISE] += 1
            if previous is not None:
                self._output[: batch.size] = previous
            padded = _between_pieces(batch) if key.shape == PIECEWISE else batch
            hidden = self._output[: key.tokens]
            hidden.copy_(self._pieces[key](padded, hidden))
            return hidden[: batch.size]

    def skipping_other_ranks_picks(model):
        """A GPU leaves their rows unwritten. Here the first expert writes something wrong."""
        group = model.ops.group
        ops = replace(model.ops, group=lambda ids, experts: group(ids % experts, experts))
        return replace(model, ops=ops, draft=model.draft and replace(model.draft, ops=ops))

    monkeypatch.setattr(model_runner, "Graphs", CpuGraphs)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    if cluster:
        cluster.models = list(map(skipping_other_ranks_picks, cluster.models))
    return replays
