"""The expert kernels in the shapes that only a dispatch gives them."""

import pytest
import torch

from deepseek_det_kernels.formats import SWIGLU

from ..helpers import assert_same_bits, relative_error
from .conftest import ACCELERATED, INTERPRETED, TOLERANCE


@pytest.mark.parametrize("device", [ACCELERATED])
@pytest.mark.parametrize(("tokens", "own"), [(2, 3), (21, 3), (21, 1)])
def test_a_ranks_picks_are_close_to_the_same_picks_among_all(ops, device, tokens, own):
    """On a GPU they have the same bits. The rank holds the first `own` of 6 experts."""
    torch.manual_seed(0)
    dtype = torch.float32 if INTERPRETED else torch.bfloat16
    x = torch.randn(tokens, 64, device=device, dtype=dtype)
    weight = torch.randn(6, 64, 64, device=device, dtype=dtype)
    ids = torch.rand(tokens, 6, device=device).argsort(1)[:, :4].int()
    is_own = (ids < own).flatten()
    picks = is_own.nonzero()[:, 0]

    def outputs(x, ids, count):
        return ops.expert_linear(x, weight[:count], ops.group(ids, count), SWIGLU)

    expected = outputs(x, ids, 6)[is_own]
    among_others = outputs(x, ids.clamp(max=own), own)[is_own]
    one_to_a_row = outputs(x[picks // 4], ids.flatten()[picks, None], own)
    for found in (among_others, one_to_a_row):
        assert relative_error(found, expected) < TOLERANCE[dtype]
        if not INTERPRETED:
            assert_same_bits(found, expected)
