import gc
from types import SimpleNamespace

import pytest
import torch

from deepseek_det.runner.forward_batch import GraphKey
from deepseek_det.runner.graphs import Graphs
from deepseek_det_kernels.attention.plan import Spans

pytestmark = pytest.mark.gpu


def new_graphs():
    return Graphs(64, 4, torch.float32, torch.device("cuda"))


def test_an_old_graph_that_becomes_garbage_during_a_capture_does_not_break_it():
    ones = torch.ones(1, 4, device="cuda")
    old = [new_graphs()]
    graphs = new_graphs()
    batch = SimpleNamespace(token_ids=[0], graph_key=GraphKey(1, None))
    old[0].replay(batch, lambda _: ones + 1)
    old[0].cycle = old[0]

    def forward(_):
        old.clear()
        # Enough objects to start a full collection.
        return ones * len([[] for _ in range(1_000_000)])

    assert graphs.replay(batch, forward).tolist() == [[1e6] * 4]
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("count", "position", "size"), [(1, 10**6, 1), (20, 100, 24), (20, 10**5, None), (65, 0, None)]
)
def test_a_prompt_gets_a_graph_only_if_it_is_short_and_near(count, position, size):
    assert new_graphs().padded_size(Spans.single(position, position + count, 1)) == size
