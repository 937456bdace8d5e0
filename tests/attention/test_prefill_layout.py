"""How a step's prompts are cut into tiles and dealt out to the processors."""

import numpy as np
import pytest

from deepseek_det.attention.fa3_prefill import lay_out, suits_own_prefill
from deepseek_det_kernels.attention.plan import Spans, offsets

PROCESSORS = 132


def spans_of(*runs):
    """Each run is (cached tokens, new tokens)."""
    positions, counts = np.array(runs).T
    return Spans(offsets(counts)[:-1], counts, positions, table_rows=np.arange(len(runs)) + 3)


@pytest.mark.parametrize("heads", [1, 4, 16, 64, 128, 192])
def test_each_row_is_in_one_tile_and_sees_the_keys_up_to_its_own(heads):
    spans = spans_of((2030, 301), (0, 1), (63, 2), (6100, 70))
    layout = lay_out(spans, heads, PROCESSORS)
    seen = []
    for first_row, rows, first_key, keys in layout.tiles:
        assert 0 < rows <= 64
        for row in range(rows):
            own_key = first_key + keys - 1 + row // heads
            assert own_key // 64 == (first_key + keys - 1) // 64
            table_row, start, count = layout.blocks[own_key // 64]
            assert own_key % 64 < count
            assert tuple(layout.blocks[first_key // 64][:2]) == (table_row, 0)
            seen.append((first_row + row, table_row, start + own_key % 64))
    each = spans.each()
    rows = np.arange(len(each.tokens) * heads)
    expected = zip(rows, each.table_rows.repeat(heads), each.positions.repeat(heads), strict=True)
    assert sorted(seen) == list(expected)
    assert layout.most_kept == 3


def test_heads_that_would_split_a_token_unevenly_are_left_to_fa3():
    assert [suits_own_prefill(heads) for heads in (8, 20, 96, 128)] == [True, False, False, True]


@pytest.mark.parametrize(
    "runs, least, most",
    [
        ([(0, 8192)], 0.97, 1),
        ([(0, 3000), (500, 77)], 0.9, 1),
        ([(30000, 16)], 0, 0.05),  # four tiles for the whole GPU
        ([(30000, 16)] * 132, 0.4, 0.55),  # half the time would go to copying
    ],
)
def test_efficiency_counts_idle_processors_and_copies(runs, least, most):
    assert least < lay_out(spans_of(*runs), 16, PROCESSORS).efficiency < most
