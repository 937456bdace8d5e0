import gc

import numpy as np
import pytest
import torch

from deepseek_det.engine.graphs import DecodeGraphs
from deepseek_det_kernels.attention_plan import Spans

pytestmark = pytest.mark.gpu


def new_graphs():
    return DecodeGraphs(64, 4, torch.float32, torch.device("cuda"))


def test_an_old_graph_that_becomes_garbage_during_a_capture_does_not_break_it():
    ones, old, graphs = torch.ones(1, 4, device="cuda"), [new_graphs()], new_graphs()
    old[0].run(old[0].uploader(), 1, lambda: ones + 1)
    old[0].cycle = old[0]

    def forward():
        old.clear()
        return ones * len([[] for _ in range(1_000_000)])  # enough objects to start a full collection

    assert graphs.run(graphs.uploader(), 1, forward).tolist() == [[1e6] * 4]
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("count", "position", "size"), [(1, 10**6, 1), (20, 100, 24), (20, 10**5, None), (65, 0, None)]
)
def test_a_prompt_gets_a_graph_only_if_it_is_short_and_near(count, position, size):
    assert new_graphs().padded_size(Spans(*np.array([[0], [count], [position], [1]]))) == size
