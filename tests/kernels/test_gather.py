import pytest
import torch

from deepseek_det_kernels.attention.gather import gather_latents

from ..helpers import assert_same_bits
from .conftest import ACCELERATED


@pytest.mark.parametrize("device", [ACCELERATED])
def test_blocks_are_copied_in_order_and_closed_with_their_last_key(device):
    pool = torch.randn(300, 1, 48, device=device)
    table = torch.randperm(300, device=device).int().view(2, 150)
    blocks = torch.tensor([[1, 0, 70], [1, 64, 6], [0, 0, 64]], dtype=torch.int32, device=device)
    copy = gather_latents(*pool.split([32, 16], 2), table, blocks)
    slots = torch.cat([table[1, :70], table[1, 69].expand(58), table[0, :64]])
    assert_same_bits(copy[:192], pool[slots, 0])
