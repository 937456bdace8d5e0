"""Which prefills get a graph: those that the host could not launch as fast as the GPU runs them."""

from types import SimpleNamespace

import pytest
import torch

from deepseek_det.distributed.layout import Shard
from deepseek_det.runner.graphs import Graphs
from tests.helpers import resolved_args


@pytest.mark.parametrize(
    ("hidden", "ranks", "page", "largest"),
    [(7168, 1, 1, 1170), (1024, 1, 1, 4096), (7168, 8, 1, 8200), (4096, 8, 256, 4096)],
)
def test_the_largest_piecewise_graph(monkeypatch, hidden, ranks, page, largest):
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    model = SimpleNamespace(
        config=SimpleNamespace(hidden_size=hidden),
        parallel=SimpleNamespace(shard=Shard(0, ranks)),
        decoder=SimpleNamespace(output_width=hidden),
        cache_specs=lambda: [SimpleNamespace(page=page)],
        dispatches=False,
        dtype=torch.bfloat16,
        device=torch.device("meta"),
    )
    args = resolved_args(chunked_prefill_size=8192, max_running_requests=8)
    assert Graphs(model, args).piecewise_sizes[-1] == largest
