import numpy as np
import pytest
import torch

from deepseek_det_kernels.training import latent_attention
from tests.helpers import assert_same_bits, relative_error

from ..conftest import ACCELERATED, INTERPRETED

pytestmark = pytest.mark.parametrize("device", [ACCELERATED])
HALF = torch.float16 if INTERPRETED else torch.bfloat16


def expanded_attention(q, q_rot, kv, k_rot, scale, lengths):
    k, v = kv.split([q.shape[2], kv.shape[2] - q.shape[2]], 2)
    scores = torch.einsum("qhd,khd->hqk", q, k) + torch.einsum("qhd,kd->hqk", q_rot, k_rot[:, 0])
    sees = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths))
    weights = (scores * scale).masked_fill(sees == 0, -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, v)


@pytest.mark.parametrize("dims", [(128, 64, 128), (32, 16, 64)])
def test_mla_gradients_are_close_to_float64_and_repeat(device, dims):
    torch.manual_seed(0)
    dim, rot, v_dim = dims
    lengths = np.array([1, 270, 128, 33])
    shapes = (2, dim), (2, rot), (2, dim + v_dim), (1, rot), (2, v_dim)
    *operands, grad = (torch.randn(lengths.sum(), *shape).to(HALF) for shape in shapes)
    wide = [x.double().requires_grad_() for x in operands]
    out = expanded_attention(*wide, 0.2, lengths)
    expected = torch.autograd.grad(out, wide, grad.double())

    grad, out, *operands = (x.detach().to(device, HALF) for x in (grad, out, *operands))
    inputs = grad, out, operands, 0.2, lengths.cumsum() - lengths, lengths
    found = latent_attention.expanded_gradients(*inputs)
    for own, other in zip(found, expected, strict=True):
        assert relative_error(own.cpu(), other) < 0.01
    for own, again in zip(found, latent_attention.expanded_gradients(*inputs), strict=True):
        assert_same_bits(again, own)
