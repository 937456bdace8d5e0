import gc

import numpy as np
import pytest

from deepseek_det.runner.forward_batch import PIECEWISE
from deepseek_det.scheduler.batch import ModelInputs
from deepseek_det_kernels.attention.plan import Spans

from ..engine.driver import Bench

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def bench(checkpoint):
    return Bench(checkpoint("v3"), "cuda")


def prepared(runner, start, stop):
    slots = np.arange(start, stop) + 1
    spans = Spans.single(start, stop, 1)
    inputs = ModelInputs(spans, slots % 500, slots)
    return runner.prepare(inputs, runner.agree(inputs))


def test_an_old_graph_that_becomes_garbage_during_a_capture_does_not_break_it(bench):
    old = [bench.core()]
    old[0].cycle = old[0]
    runner = bench.core().pipeline.runner
    batch = prepared(runner, 0, 1)

    def run_model(batch, previous):
        old.clear()
        count = len([[] for _ in range(1_000_000)])  # enough objects to start a full collection
        return runner.run_model(batch, previous).fill_(count // 10**6)

    runner.graphs.capture(batch, run_model)
    assert runner.forward(batch).unique().tolist() == [1]
    assert gc.isenabled()


def test_a_step_gets_a_whole_graph_then_pieces_then_none_as_it_grows(bench):
    runner = bench.core(max_running_requests=128, chunked_prefill_size=512).pipeline.runner
    steps = [(5000, 5001), (100, 120), (5000, 5100), (0, 200), (0, 700)]
    keys = [prepared(runner, *step).graph_key for step in steps]
    found = [key and (key.tokens, key.shape == PIECEWISE) for key in keys]
    assert found == [(1, False), (24, False), (112, True), (224, True), None]


def test_no_decode_of_a_small_batch_lacks_a_whole_graph(bench):
    runner = bench.core().pipeline.runner
    random = np.random.default_rng(0)
    for _ in range(300):
        size = random.integers(1, 17)
        positions = random.integers(0, 2 ** random.integers(1, 13), size)
        zeros = np.zeros(size, int)
        spans = Spans(np.arange(size), zeros + 1, positions, zeros)
        assert runner.agree(ModelInputs(spans, zeros, zeros)).shape != PIECEWISE
